#pragma once

#include <vector>

#include "backend/cpu/context.h"

namespace sluice::cpu {

class CpuGatedDelta : public GatedDelta {
 public:
  CpuGatedDelta(Context& context, const DeltaSpec& spec, const DeltaWeights& weights);

  void apply(const Step& step, const CpuBuffer& projected, CpuBuffer& out);

 private:
  float* state(int slot, int key_head) const;

  Context& context_;
  DeltaSpec spec_;
  std::vector<float> conv_;  // [width, channels]
  std::vector<float> rates_;
  std::vector<float> dt_bias_;
  std::vector<float> norm_;
  size_t state_floats_;
  Block slots_;  // [slots, key_heads, state_floats_]
};

}  // namespace sluice::cpu
