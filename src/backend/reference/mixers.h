#pragma once

#include <map>
#include <vector>

#include "backend/backend.h"
#include "backend/reference/math.h"

namespace sluice::reference {

class ReferenceAttention : public Attention {
 public:
  ReferenceAttention(AttentionSpec spec, const AttentionWeights& weights)
      : spec_(std::move(spec)),
        q_norm_(weights.q_norm.read_floats()),
        k_norm_(weights.k_norm.read_floats()) {}

  Row next_token(const StepSequence& sequence, int position, Values projected);
  void copy_page(const PageCopy& copy);

 private:
  struct Entry {
    Row keys;
    Row values;
  };

  Row clipped(Row x) const;
  Row norm_and_rotate(Row heads, const Row& norm, int position) const;
  Entry& entry(const StepSequence& sequence, int position);

  AttentionSpec spec_;
  Row q_norm_;
  Row k_norm_;
  std::map<int, Entry> cache_;  // by page * kPageTokens + place in the page
};

class ReferenceGatedDelta : public GatedDelta {
 public:
  ReferenceGatedDelta(const DeltaSpec& spec, const DeltaWeights& weights);

  void run(const Step& step, const StepSequence& sequence, const std::vector<Row>& projected,
           std::vector<Row>& out);

 private:
  struct State {
    std::vector<Row> history;       // the convolution's last width - 1 inputs, the oldest first
    std::vector<double> recurrent;  // [value_heads, key_dim, value_dim]
  };

  Row convolve(State& state, Values inputs) const;
  Row next_token(State& state, Values projected) const;

  DeltaSpec spec_;
  Row conv_;
  Row a_log_;
  Row dt_bias_;
  Row norm_;
  std::map<int, State> slots_;
};

}  // namespace sluice::reference
