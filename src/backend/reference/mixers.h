#pragma once

#include <vector>

#include "backend/backend.h"
#include "backend/reference/math.h"

namespace sluice::reference {

class ReferenceAttention : public Attention {
 public:
  ReferenceAttention(AttentionSpec spec, const AttentionWeights& weights, CacheStore& cache,
                     int pages);

  Row next_token(const Step& step, std::span<const int32_t> pages, int row, Values projected);

 private:
  Row clipped(Row x) const;
  Row norm_and_rotate(Row heads, size_t head_dim, const Row& norm,
                      const RotaryPosition& position) const;
  // [keys | values | the indexer's key | the rotary position]
  std::span<float> entry(std::span<const int32_t> pages, int position) const;
  Row block_key(std::span<const int32_t> pages, int block) const;
  std::vector<int> attended_positions(const Step& step, std::span<const int32_t> pages, int row,
                                      Values projected) const;

  AttentionSpec spec_;
  Row q_norm_;
  Row k_norm_;
  Row index_q_norm_;
  Row index_k_norm_;
  size_t entry_size_;
  float* cache_;  // [pages, kPageTokens, entry_size_]
};

class ReferenceGatedDelta : public GatedDelta {
 public:
  ReferenceGatedDelta(const DeltaSpec& spec, const DeltaWeights& weights, CacheStore& cache,
                      int slots);

  void run(const Step& step, const StepSequence& sequence, const std::vector<Row>& projected,
           std::vector<Row>& out);

 private:
  // [value_heads, key_dim, value_dim], and then the convolution's last width - 1 inputs, the oldest
  // first.
  using State = std::vector<double>;

  Row convolve(State& state, Values inputs) const;
  Row next_token(State& state, Values projected) const;

  DeltaSpec spec_;
  Row conv_;
  Row a_log_;
  Row dt_bias_;
  Row norm_;
  size_t state_size_;
  double* slots_;
};

}  // namespace sluice::reference
