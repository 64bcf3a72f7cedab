#include "backend/cuda/sampler.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace sluice::cuda {
namespace {

// What the kernel reads and writes for a step. The lists follow.
struct SampleArrays {
  SampleArrays(BumpAllocator& allocator, size_t rows, size_t logprob_count)
      : draws(allocator.take<Draw>(rows)),
        tokens(allocator.take<Token>(rows)),
        logprobs(allocator.take<TokenLogprob>(logprob_count)) {}

  Draw* draws;
  Token* tokens;
  TokenLogprob* logprobs;
};

size_t list_bytes(const Step& step) {
  BumpAllocator size;
  for (const LogitsRequest& request : step.logits_requests) {
    size.take<TokenCount>(request.history.size);
    size.take<TokenBias>(request.biases.size);
    size.take<uint32_t>(request.allowed.size);
    size.take<Token>(request.stop_tokens.size);
  }
  return size.used();
}

template <typename T>
List<T> copy_list(std::span<const T> items, BumpAllocator& allocator) {
  T* const copy = allocator.take<T>(items.size());
  std::ranges::copy(items, copy);
  return {copy, static_cast<int>(items.size())};
}

}  // namespace

void CudaSampler::reserve(int vocab_size, int /*max_outputs*/) {
  vocab_size_ = vocab_size;
  counts_.resize(vocab_size);
  BumpAllocator size;
  Sampling sampling;
  lay_out_scratch(size, sampling);
  context_.reserve_scratch(size.used());
}

void CudaSampler::lay_out_scratch(BumpAllocator& allocator, Sampling& sampling) const {
  const size_t values = size_t{1} * padded_cols(vocab_size_) *
                        sampling_blocks(context_.gpu(), context_.limits().max_outputs);
  sampling.candidates = {allocator.take<uint64_t>(values), vocab_size_};
  sampling.copies = {allocator.take<float>(values), vocab_size_};
}

std::span<const TokenCount> CudaSampler::count_history(const SamplingMetadata& request) {
  constexpr int32_t kListed = -1;
  history_.clear();
  if (!request.has_penalties()) return {};
  for (const Token token : request.history) counts_[token] = 0;
  for (const Token token : request.history.subspan(request.prompt_length)) ++counts_[token];
  for (const Token token : request.history) {
    const int32_t count = std::exchange(counts_[token], kListed);
    if (count != kListed) history_.push_back({token, count});
  }
  return history_;
}

Draw CudaSampler::make_draw(const Step& step, const LogitsRequest& request, BumpAllocator& lists) {
  constexpr float kSharpest = 1e30F;
  SamplingMetadata sampling = step.sampling_of(request);
  const bool is_pending = !sampling.history.empty() && sampling.history.back() == kPendingToken;
  if (is_pending) sampling.history = sampling.history.first(sampling.history.size() - 1);
  const float temperature = sampling.temperature;
  return {.filters = {.sharpness = temperature > 0 ? std::min(1 / temperature, kSharpest) : 0,
                      .top_k = sampling.top_k,
                      .top_p = sampling.top_p,
                      .min_p = sampling.min_p,
                      .draw = sampling.draw},
          .repetition_penalty = sampling.repetition_penalty,
          .presence_penalty = sampling.presence_penalty,
          .frequency_penalty = sampling.frequency_penalty,
          .history = copy_list(count_history(sampling), lists),
          .biases = copy_list(sampling.biases, lists),
          .allowed = copy_list(sampling.allowed, lists),
          .stop_tokens = copy_list(request.stop_tokens.of(step.token_lists), lists),
          .stop_replacement = request.stop_replacement,
          .forced_token = request.forced_token,
          .top_logprobs = request.top_logprobs,
          .has_pending_token = is_pending};
}

void CudaSampler::submit(Buffer& buffer, const Step& step) {
  const std::vector<LogitsRequest>& requests = step.logits_requests;
  size_t logprob_count = 0;
  returned_logits_.clear();
  for (int row = 0; row < std::ssize(requests); ++row) {
    logprob_count += requests[row].top_logprobs + 1;
    if (!requests[row].returns_logits) continue;
    returned_logits_.resize(returned_logits_.size() + vocab_size_);
    buffer.read(row, std::span(returned_logits_).last(vocab_size_));
  }

  Mailbox& mailbox = mailboxes_[submitted_++ % mailboxes_.size()];
  BumpAllocator size;
  SampleArrays(size, requests.size(), logprob_count);
  const size_t bytes = size.used() + list_bytes(step);
  if (mailbox.memory.bytes() < bytes) mailbox.memory = PinnedMemory(2 * bytes);
  BumpAllocator room(mailbox.memory.data());
  const SampleArrays arrays(room, requests.size(), logprob_count);
  // What stays of these marks a row that is not finite, or a vocabulary that is too small.
  std::fill_n(arrays.logprobs, logprob_count,
              TokenLogprob{kNoToken, -std::numeric_limits<float>::infinity()});
  TokenLogprob* logprobs = arrays.logprobs;
  for (size_t row = 0; row < requests.size(); ++row) {
    Draw& draw = arrays.draws[row] = make_draw(step, requests[row], room);
    if (draw.top_logprobs != kNoLogprobs) draw.logprobs = logprobs;
    logprobs += draw.top_logprobs + 1;
  }

  Sampling sampling;
  sampling.rows = static_cast<int>(requests.size());
  sampling.draws = arrays.draws;
  sampling.logits = static_cast<CudaBuffer&>(buffer).floats();
  sampling.tokens = arrays.tokens;
  sampling.last_tokens = context_.last_tokens();
  BumpAllocator scratch = context_.scratch();
  lay_out_scratch(scratch, sampling);
  sample(context_.gpu(), sampling);
  context_.record(mailbox.done);
  mailbox.samples = {
      {arrays.tokens, requests.size()}, {arrays.logprobs, logprob_count}, returned_logits_};
}

Samples CudaSampler::collect() {
  const Mailbox& mailbox = mailboxes_[collected_++ % mailboxes_.size()];
  context_.wait(mailbox.done);
  return mailbox.samples;
}

}  // namespace sluice::cuda
