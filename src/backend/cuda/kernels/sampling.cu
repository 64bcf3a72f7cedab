// A block samples a row without sorting it. Weights are whole numbers, so their sums are exact in
// any order, and a rank is one number, so each filter is a search for the lowest rank to keep.

#include <algorithm>

#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/math.cuh"
#include "backend/cuda/kernels/sampling.h"

namespace sluice::cuda {
namespace {

constexpr int kSampleThreads = 1024;
constexpr float kBestWeight = 0x1p40F;

using Rank = uint64_t;  // higher for a higher logit, and then for a lower token

__device__ Rank rank_of(float logit, int token) {
  return Rank{order_key(logit)} << 32 | ~static_cast<uint32_t>(token);
}
__device__ float logit_of(Rank rank) { return from_order_key(static_cast<uint32_t>(rank >> 32)); }
__device__ Token token_of(Rank rank) { return static_cast<Token>(~static_cast<uint32_t>(rank)); }

class RowSampler {
 public:
  __device__ RowSampler(const Draw& draw, const float* logits, int vocabulary, Rank* candidates)
      : draw_(draw), logits_(logits), vocabulary_(vocabulary), candidates_(candidates) {}

  __device__ Token run() {
    float own_logit = -INFINITY;
    int own_token = 0;
    uint32_t magnitude = 0;
    for_each_logit(0, vocabulary_, thread_index(), kSampleThreads, [&](float logit, int token) {
      magnitude = max(magnitude, magnitude_bits(logit));
      own_token = logit > own_logit ? token : own_token;
      own_logit = fmaxf(own_logit, logit);
    });
    if (__syncthreads_or(magnitude >= kInfinityBits ? 1 : 0) != 0) return kNoToken;
    const Rank own_best = rank_of(own_logit, own_token);
    const Rank best = block_reduce(own_best, Max());
    if (draw_.sharpness == 0) return token_of(best);
    peak_ = logit_of(best);

    uint64_t total = 0;
    if (draw_.top_k > 0 && draw_.top_k < vocabulary_) {
      keep_top_k(own_best);
      total = sum_over_candidates(lowest_kept_, [&](Rank rank) { return weight(logit_of(rank)); });
    } else if (draw_.top_p < 1) {
      total = collect_for_nucleus();
    }
    if (draw_.top_p < 1) {
      const auto mass = static_cast<uint64_t>(ceil(static_cast<double>(total) * draw_.top_p));
      keep_until(mass > 0 ? mass : 1, [&](Rank rank) { return weight(logit_of(rank)); });
    }
    return draw_from_kept();
  }

 private:
  // Thread `index` of `threads` takes its share, four at a time. `first` is a multiple of four.
  template <typename Visit>
  __device__ void for_each_logit(int first, int end, int index, int threads, Visit visit) const {
    constexpr int kAtOnce = 4;
    int token = first + 4 * index;
#pragma unroll 1
    for (; token + 4 * (kAtOnce - 1) * threads + 4 <= end; token += 4 * kAtOnce * threads) {
      float4 fours[kAtOnce];
      for (int i = 0; i < kAtOnce; ++i)
        fours[i] = load_as<float4>(logits_ + token + 4 * i * threads);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float values[] = {fours[i].x, fours[i].y, fours[i].z, fours[i].w};
        for (int j = 0; j < 4; ++j) visit(values[j], token + 4 * i * threads + j);
      }
    }
#pragma unroll 1
    for (; token < end; token += 4 * threads) {
#pragma unroll 1
      for (int j = token; j < min(token + 4, end); ++j) visit(logits_[j], j);
    }
  }

  __device__ float share_of_best(float logit) const {
    return ptx::exp2_approx((logit - peak_) * draw_.sharpness * kLog2E);
  }
  __device__ uint64_t weight(float logit) const {
    return __float2ull_rn(share_of_best(logit) * kBestWeight);
  }
  __device__ uint64_t kept_weight(float logit, int token) const {
    const bool kept = rank_of(logit, token) >= lowest_kept_ && share_of_best(logit) >= draw_.min_p;
    return kept ? weight(logit) : 0;
  }

  template <typename Wanted>
  __device__ void collect(Wanted wanted) {
    __shared__ int count;
    if (thread_index() == 0) count = 0;
    __syncthreads();
    for_each_logit(0, vocabulary_, thread_index(), kSampleThreads, [&](float logit, int token) {
      if (wanted(logit)) candidates_[atomicAdd(&count, 1)] = rank_of(logit, token);
    });
    __syncthreads();
    candidate_count_ = count;
  }

  template <typename Measure>
  __device__ uint64_t sum_over_candidates(Rank lowest, Measure measure) const {
    uint64_t sum = 0;
#pragma unroll 2
    for (int i = thread_index(); i < candidate_count_; i += kSampleThreads)
      sum += candidates_[i] >= lowest ? measure(candidates_[i]) : 0;
    return block_reduce(sum, Sum());
  }

  // Keeps the fewest best candidates whose measures reach `needed`. It finds the rank bit by bit.
  template <typename Measure>
  __device__ void keep_until(uint64_t needed, Measure measure) {
    uint32_t token_bits = 1;
    while (token_bits < static_cast<uint32_t>(vocabulary_)) token_bits = token_bits << 1 | 1;
    Rank lowest = ~token_bits;  // every rank has these bits
    for (Rank bit = Rank{1} << 63; bit != 0; bit >>= 1) {
      if ((lowest & bit) != 0) continue;
      const uint64_t sum = sum_over_candidates(lowest | bit, measure);
      if (sum >= needed) lowest |= bit;
      if (sum == needed) break;
    }
    lowest_kept_ = Max()(lowest_kept_, lowest);
  }

  // If k threads each have a logit above some bar, then the k best logits are above it too.
  __device__ void keep_top_k(Rank own_best) {
    uint32_t bar = 0;
    for (uint32_t bit = 1U << 31; bit >= 1U << 16; bit >>= 1) {
      if (__syncthreads_count(own_best >> 32 >= (bar | bit) ? 1 : 0) >= draw_.top_k) bar |= bit;
    }
    collect([&](float logit) { return order_key(logit) >= bar; });
    lowest_kept_ = Rank{bar} << 32;
    keep_until(draw_.top_k, [](Rank) { return uint64_t{1}; });
  }

  // All the tokens under the bar together weigh less than what top-p leaves out.
  __device__ uint64_t collect_for_nucleus() {
    uint64_t total = 0;
    for_each_logit(0, vocabulary_, thread_index(), kSampleThreads,
                   [&](float logit, int) { total += weight(logit); });
    total = block_reduce(total, Sum());
    const float mean = static_cast<float>(total) / kBestWeight / static_cast<float>(vocabulary_);
    const float bar = 0.99F * (1 - draw_.top_p) * mean;
    collect([&](float logit) { return share_of_best(logit) >= bar; });
    Rank complement = 0;  // of the lowest candidate
    for (int i = thread_index(); i < candidate_count_; i += kSampleThreads)
      complement = Max()(complement, ~candidates_[i]);
    lowest_kept_ = ~block_reduce(complement, Max());
    return total;
  }

  // Each round, the warps weigh a part of the range each, and the part under the draw remains.
  __device__ Token draw_from_kept() const {
    __shared__ uint64_t of_warp[kWarp];
    int first = 0;
    uint64_t target = 0;
    int size = round_up(vocabulary_, 4) + 4;
    for (bool is_whole = true; size > 4; is_whole = false) {
      const int end = min(first + size, vocabulary_);
      size = round_up(ceil_div(size, kWarp), 4);
      const int start = first + warp_index() * size;
      uint64_t sum = 0;
      for_each_logit(start, min(start + size, end), lane_index(), kWarp,
                     [&](float logit, int token) { sum += kept_weight(logit, token); });
      sum = warp_reduce(sum, Sum());
      __syncthreads();
      if (lane_index() == 0) of_warp[warp_index()] = sum;
      __syncthreads();

      const uint64_t covered = warp_prefix_sum(of_warp[lane_index()]);
      const uint64_t total = __shfl_sync(kAllLanes, covered, kWarp - 1);
      if (is_whole) target = static_cast<uint64_t>(static_cast<double>(total) * draw_.draw);
      const int part = __popc(__ballot_sync(kAllLanes, covered <= target));
      target -= __shfl_sync(kAllLanes, covered - of_warp[lane_index()], part);
      first += part * size;
    }
    for (uint64_t covered = kept_weight(logits_[first], first); covered <= target;) {
      ++first;
      covered += kept_weight(logits_[first], first);
    }
    return first;
  }

  const Draw draw_;
  const float* const logits_;
  const int vocabulary_;
  Rank* const candidates_;
  int candidate_count_ = 0;
  float peak_ = 0;
  Rank lowest_kept_ = 0;
};

__device__ void adjust_logits(const Draw& draw, float* logits, int vocabulary) {
  for (int i = thread_index(); i < draw.penalty_count; i += kSampleThreads) {
    const Penalty penalty = draw.penalties[i];
    float& logit = logits[penalty.token];
    logit = logit > 0 ? logit / draw.repetition_penalty : logit * draw.repetition_penalty;
    logit -= penalty.subtracted;
  }
  __syncthreads();
  for (int i = thread_index(); i < draw.bias_count; i += kSampleThreads) {
    const TokenBias bias = draw.biases[i];
    logits[bias.token] += bias.bias;
  }
  __syncthreads();
  if (draw.allowed == nullptr) return;
  // A thread to a word, since the mask is in the host's memory.
  for (int first = 32 * thread_index(); first < vocabulary; first += 32 * kSampleThreads) {
    const uint32_t word = draw.allowed[first / 32];
#pragma unroll 1
    for (int bit = 0; bit < min(32, vocabulary - first); ++bit) {
      if ((word >> bit & 1) == 0) logits[first + bit] += kForbidden;
    }
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kSampleThreads)
    sample_kernel(int rows, const Draw* draws, Rows<float> logits, Rows<uint64_t> candidates,
                  Token* tokens) {
  __shared__ uint64_t draw_words[sizeof(Draw) / 8];
  for (auto row = static_cast<int>(blockIdx.x); row < rows; row += static_cast<int>(gridDim.x)) {
    // The draws are in the host's memory, so each is read once.
    __syncthreads();
    if (thread_index() == 0) store_as(draw_words, draws[row]);
    __syncthreads();
    const auto draw = load_as<Draw>(draw_words);
    ptx::await_prior_kernels();
    adjust_logits(draw, logits[row], logits.cols);
    const Token token = RowSampler(draw, logits[row], logits.cols, candidates[blockIdx.x]).run();
    if (thread_index() == 0) tokens[row] = token;
  }
}

}  // namespace

int sampling_blocks(const Gpu& gpu, int rows) { return std::min(rows, gpu.multiprocessors); }

void sample(const Gpu& gpu, int rows, const Draw* draws, Rows<float> logits,
            Rows<uint64_t> candidates, Token* tokens) {
  const Grid grid = {.blocks = dim3(sampling_blocks(gpu, rows)), .threads = kSampleThreads};
  launch(gpu, sample_kernel, grid, rows, draws, logits, candidates, tokens);
}

}  // namespace sluice::cuda
