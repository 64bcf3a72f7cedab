#include <algorithm>

#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/row_sampler.cuh"

namespace sluice::cuda {
namespace {

template <typename T, typename Visit>
__device__ void for_each_in(List<T> list, Visit visit) {
  for (int i = thread_index(); i < list.size; i += kSampleThreads) visit(list.items[i]);
}

__device__ void apply_penalties(const Draw& draw, Token last_token, float* logits) {
  const Token pending = draw.has_pending_token ? last_token : kNoToken;
  const auto penalize = [&](Token token, int outputs) {
    float& logit = logits[token];
    logit = logit > 0 ? logit / draw.repetition_penalty : logit * draw.repetition_penalty;
    if (outputs > 0)
      logit -= draw.presence_penalty + draw.frequency_penalty * static_cast<float>(outputs);
  };
  bool is_listed = pending == kNoToken;
  for_each_in(draw.history, [&](TokenCount entry) {
    is_listed = is_listed || entry.token == pending;
    penalize(entry.token, entry.outputs + (entry.token == pending ? 1 : 0));
  });
  if (__syncthreads_or(is_listed ? 1 : 0) == 0 && thread_index() == 0) penalize(pending, 1);
}

__device__ void adjust_logits(const Draw& draw, Token last_token, float* logits, int vocabulary) {
  apply_penalties(draw, last_token, logits);
  __syncthreads();
  for_each_in(draw.biases, [&](TokenBias bias) { logits[bias.token] += bias.bias; });
  __syncthreads();
  // A thread to a word, since the mask is in the host's memory.
  for (int word = thread_index(); word < draw.allowed.size; word += kSampleThreads) {
    const uint32_t bits = draw.allowed.items[word];
#pragma unroll 1
    for (int bit = 0; bit < min(32, vocabulary - 32 * word); ++bit) {
      if ((bits >> bit & 1) == 0) logits[32 * word + bit] += kForbidden;
    }
  }
  __syncthreads();
}

__device__ Token steered(const Draw& draw, Token token) {
  bool stops = false;
  for_each_in(draw.stop_tokens, [&](Token stop) { stops = stops || stop == token; });
  if (__syncthreads_or(stops ? 1 : 0) != 0) token = draw.stop_replacement;
  return token != kNoToken && draw.forced_token != kNoToken ? draw.forced_token : token;
}

__device__ Token sample_row(const Sampling& sampling, const Draw& draw, int row) {
  const int vocabulary = sampling.logits.cols;
  float* const raw = sampling.logits[row];
  float* logits = raw;
  if (draw.history.size + draw.biases.size + draw.allowed.size > 0) {
    if (draw.logprobs != nullptr) {  // which are of the raw logits
      logits = sampling.copies[blockIdx.x];
      for (int col = 4 * thread_index(); col < vocabulary; col += 4 * kSampleThreads)
        store_as(logits + col, load_as<float4>(raw + col));
      __syncthreads();
    }
    adjust_logits(draw, sampling.last_tokens[row], logits, vocabulary);
  }
  Rank* const candidates = sampling.candidates[blockIdx.x];
  const Token token =
      steered(draw, RowSampler(draw.filters, logits, vocabulary, candidates).sample());
  if (token != kNoToken && draw.logprobs != nullptr) {
    RowSampler({.sharpness = 1}, raw, vocabulary, candidates)
        .write_logprobs(token, draw.top_logprobs, draw.logprobs);
  }
  return token;
}

__global__ void __launch_bounds__(kSampleThreads) sample_kernel(Sampling sampling) {
  constexpr int kDrawWords = sizeof(Draw) / sizeof(uint64_t);
  __shared__ uint64_t draw[kDrawWords];
  for (auto row = static_cast<int>(blockIdx.x); row < sampling.rows;
       row += static_cast<int>(gridDim.x)) {
    // The draws are in the host's memory, so each is read once.
    __syncthreads();
    if (thread_index() < kDrawWords)
      draw[thread_index()] =
          reinterpret_cast<const uint64_t*>(sampling.draws + row)[thread_index()];
    __syncthreads();
    ptx::await_prior_kernels();
    const Token token = sample_row(sampling, *reinterpret_cast<const Draw*>(draw), row);
    if (thread_index() == 0) sampling.tokens[row] = sampling.last_tokens[row] = token;
  }
}

}  // namespace

int sampling_blocks(const Gpu& gpu, int rows) { return std::min(rows, gpu.multiprocessors); }

void sample(const Gpu& gpu, const Sampling& sampling) {
  if (sampling.rows == 0) return;
  const Grid grid = {.blocks = dim3(sampling_blocks(gpu, sampling.rows)),
                     .threads = kSampleThreads};
  launch(gpu, sample_kernel, grid, sampling);
}

}  // namespace sluice::cuda
