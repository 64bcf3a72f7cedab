#include "backend/cuda/sampler.h"

#include <algorithm>
#include <utility>

namespace sluice::cuda {

CudaSampler::CudaSampler(Context& context)
    : context_(context),
      draws_(sizeof(Draw) * context.limits().max_outputs),
      tokens_(sizeof(Token) * context.limits().max_outputs) {}

void CudaSampler::reserve(int vocab_size) {
  counts_.resize(std::max<size_t>(counts_.size(), vocab_size));
  context_.reserve_scratch(sizeof(uint64_t) * padded_cols(vocab_size) *
                           sampling_blocks(context_.gpu(), context_.limits().max_outputs));
}

void CudaSampler::list_penalties(const SamplingMetadata& request) {
  constexpr int32_t kListed = -1;
  for (const Token token : request.history) counts_[token] = 0;
  for (const Token token : request.history.subspan(request.prompt_length)) ++counts_[token];
  for (const Token token : request.history) {
    const int32_t count = std::exchange(counts_[token], kListed);
    if (count == kListed) continue;
    const float if_output =
        request.presence_penalty + request.frequency_penalty * static_cast<float>(count);
    penalties_.push_back({token, count > 0 ? if_output : 0});
  }
}

void CudaSampler::make_room_for_lists(std::span<const SamplingMetadata> requests) {
  BumpAllocator size;
  for (const SamplingMetadata& request : requests) {
    size.take<Penalty>(request.has_penalties() ? request.history.size() : 0);
    size.take<TokenBias>(request.biases.size());
    size.take<uint32_t>(request.allowed.size());
  }
  if (lists_.bytes() < size.used()) lists_ = PinnedMemory(2 * size.used());
}

void CudaSampler::sample(Buffer& buffer, std::span<const SamplingMetadata> requests,
                         std::span<Token> tokens) {
  const Rows<float> logits = static_cast<CudaBuffer&>(buffer).floats();
  constexpr float kSharpest = 1e30F;
  make_room_for_lists(requests);
  BumpAllocator room(lists_.data());
  const auto pinned = [&]<typename T>(std::span<const T> values) -> const T* {
    if (values.empty()) return nullptr;
    T* copy = room.take<T>(values.size());
    std::ranges::copy(values, copy);
    return copy;
  };
  Draw* draw = draws_.data<Draw>();
  for (const SamplingMetadata& request : requests) {
    penalties_.clear();
    if (request.has_penalties()) list_penalties(request);
    *draw++ = {
        .sharpness = request.temperature > 0 ? std::min(1 / request.temperature, kSharpest) : 0,
        .top_k = request.top_k,
        .top_p = request.top_p,
        .min_p = request.min_p,
        .draw = request.draw,
        .repetition_penalty = request.repetition_penalty,
        .penalties = pinned(std::span<const Penalty>(penalties_)),
        .biases = pinned(request.biases),
        .allowed = pinned(request.allowed),
        .penalty_count = static_cast<int32_t>(penalties_.size()),
        .bias_count = static_cast<int32_t>(request.biases.size())};
  }

  cuda::sample(context_.gpu(), static_cast<int>(requests.size()), draws_.data<Draw>(), logits,
               {context_.scratch().take<uint64_t>(0), logits.cols}, tokens_.data<Token>());
  context_.synchronize();
  std::copy_n(tokens_.data<Token>(), requests.size(), tokens.begin());
}

}  // namespace sluice::cuda
