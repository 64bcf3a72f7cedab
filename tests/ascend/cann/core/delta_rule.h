#pragma once

#include "core/tensor.h"

namespace stand_in {

// The operands that every gated delta rule operator has.
struct DeltaRule {
  Tensor query;  // [T, key heads, Dk]
  Tensor key;
  Tensor value;  // [T, value heads, Dv]
  Tensor beta;   // [T, value heads]
  Tensor g;      // the same, optional: the logarithm of the decay
  Tensor state;  // [slots, value heads, Dv, Dk]
  Tensor out;
  float scale;

  void check(int64_t most_heads, int64_t longest_head) const;

  // Takes one token into `memory`, a slot's worth of state, and stores the token's output.
  void advance(int64_t token, Floats& memory) const;

  // The recurrent operator. Sequences follow each other. Each starts from the
  // slot of its last accepted token, and leaves the state after each token in that token's slot.
  void run_in_slots(const Ints& lengths, const Ints& slots, const Ints& accepted) const;
};

}  // namespace stand_in
