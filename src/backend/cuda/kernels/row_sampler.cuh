#pragma once

// A block samples a row without sorting it. Weights are whole numbers, so their sums are exact in
// any order, and a rank is one number, so each filter is a search for the lowest rank to keep.

#include "backend/cuda/kernels/math.cuh"
#include "backend/cuda/kernels/sampling.h"

namespace sluice::cuda {

inline constexpr int kSampleThreads = 1024;
inline constexpr float kBestWeight = 0x1p40F;

using Rank = uint64_t;  // higher for a higher logit, and then for a lower token

__device__ inline Rank rank_of(float logit, int token) {
  return Rank{order_key(logit)} << 32 | ~static_cast<uint32_t>(token);
}
__device__ inline float logit_of(Rank rank) {
  return from_order_key(static_cast<uint32_t>(rank >> 32));
}
__device__ inline Token token_of(Rank rank) {
  return static_cast<Token>(~static_cast<uint32_t>(rank));
}

class RowSampler {
 public:
  __device__ RowSampler(const Filters& filters, const float* logits, int vocabulary,
                        Rank* candidates)
      : filters_(filters), logits_(logits), vocabulary_(vocabulary), candidates_(candidates) {}

  __device__ Token sample() {
    if (!find_best()) return kNoToken;
    if (filters_.sharpness == 0) return token_of(best_);

    uint64_t total = 0;
    if (filters_.top_k > 0 && filters_.top_k < vocabulary_) {
      keep_top_k(filters_.top_k);
      total = sum_over_candidates(lowest_kept_, [&](Rank rank) { return weight(logit_of(rank)); });
    } else if (filters_.top_p < 1) {
      total = collect_for_nucleus();
    }
    if (filters_.top_p < 1) {
      const auto mass = static_cast<uint64_t>(ceil(static_cast<double>(total) * filters_.top_p));
      keep_until(mass > 0 ? mass : 1, [&](Rank rank) { return weight(logit_of(rank)); });
    }
    return draw_from_kept();
  }

  // Of `token`, and then of the best `count`. The sharpness must be 1.
  __device__ void write_logprobs(Token token, int count, TokenLogprob* entries) {
    find_best();
    const float log_total = logf(static_cast<float>(total_weight()) / kBestWeight);
    if (thread_index() == 0) entries[0] = {token, logits_[token] - peak_ - log_total};
    if (count == 0) return;
    keep_top_k(count);
    for (int i = thread_index(); i < candidate_count_; i += kSampleThreads) {
      const Rank rank = candidates_[i];
      if (rank < lowest_kept_) continue;
      int place = 1;
      for (int other = 0; other < candidate_count_; ++other) place += candidates_[other] > rank;
      entries[place] = {token_of(rank), logit_of(rank) - peak_ - log_total};
    }
  }

 private:
  // False if a logit is not finite.
  __device__ bool find_best() {
    float own_logit = -INFINITY;
    int own_token = 0;
    uint32_t magnitude = 0;
    for_each_logit(0, vocabulary_, thread_index(), kSampleThreads, [&](float logit, int token) {
      magnitude = max(magnitude, magnitude_bits(logit));
      own_token = logit > own_logit ? token : own_token;
      own_logit = fmaxf(own_logit, logit);
    });
    own_best_ = rank_of(own_logit, own_token);
    best_ = block_reduce(own_best_, Max());
    peak_ = logit_of(best_);
    return __syncthreads_or(magnitude >= kInfinityBits ? 1 : 0) == 0;
  }

  __device__ uint64_t total_weight() const {
    uint64_t total = 0;
    for_each_logit(0, vocabulary_, thread_index(), kSampleThreads,
                   [&](float logit, int) { total += weight(logit); });
    return block_reduce(total, Sum());
  }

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
    return ptx::exp2_approx((logit - peak_) * filters_.sharpness * kLog2E);
  }
  __device__ uint64_t weight(float logit) const {
    return __float2ull_rn(share_of_best(logit) * kBestWeight);
  }
  __device__ uint64_t kept_weight(float logit, int token) const {
    const bool kept =
        rank_of(logit, token) >= lowest_kept_ && share_of_best(logit) >= filters_.min_p;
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
  __device__ void keep_top_k(int k) {
    uint32_t bar = 0;
    for (uint32_t bit = 1U << 31; bit >= 1U << 16; bit >>= 1) {
      if (__syncthreads_count(own_best_ >> 32 >= (bar | bit) ? 1 : 0) >= k) bar |= bit;
    }
    collect([&](float logit) { return order_key(logit) >= bar; });
    lowest_kept_ = Rank{bar} << 32;
    keep_until(k, [](Rank) { return uint64_t{1}; });
  }

  // All the tokens under the bar together weigh less than what top-p leaves out.
  __device__ uint64_t collect_for_nucleus() {
    const uint64_t total = total_weight();
    const float mean = static_cast<float>(total) / kBestWeight / static_cast<float>(vocabulary_);
    const float bar = 0.99F * (1 - filters_.top_p) * mean;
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
      if (is_whole) target = static_cast<uint64_t>(static_cast<double>(total) * filters_.draw);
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

  const Filters filters_;
  const float* const logits_;
  const int vocabulary_;
  Rank* const candidates_;
  int candidate_count_ = 0;
  Rank own_best_ = 0;  // among this thread's logits
  Rank best_ = 0;
  float peak_ = 0;
  Rank lowest_kept_ = 0;
};

}  // namespace sluice::cuda
