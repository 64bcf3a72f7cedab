#pragma once

#include <vector>

#include "backend/cpu/context.h"

namespace sluice::cpu {

class CpuGatedDelta : public GatedDelta {
 public:
  CpuGatedDelta(Context& context, const DeltaSpec& spec, const DeltaWeights& weights,
                CacheStore& cache);

  // What it needs of `Context::between_stages`.
  static size_t staged_bytes(const Kernels& kernels, const DeltaSpec& spec, int max_rows,
                             int threads);

  void apply(const Step& step, const CpuBuffer& projected, CpuBuffer& out);

 private:
  struct Call {
    const Step& step;
    const CpuBuffer& projected;
    CpuBuffer& out;
  };

  void apply_head(const Call& call, const StepSequence& sequence, int head, int thread) const;
  // For more threads than there are key heads in the step.
  void apply_in_stages(const Call& call, int heads) const;
  void begin(const Step& step, const StepSequence& sequence, int head) const;
  // The tokens that lead up to one of the sequence's state writes; none if it has no such write.
  DeltaRun segment_of(const Call& call, const StepSequence& sequence, int head,
                      size_t segment) const;
  void save(const DeltaRun& run, const StateWrite& write) const;
  float* state(int slot, int key_head) const;

  Context& context_;
  DeltaSpec spec_;
  std::vector<float> conv_;  // [width, channels]
  std::vector<float> rates_;
  std::vector<float> dt_bias_;
  std::vector<float> norm_;
  DeltaLayer layer_;
  size_t state_floats_;
  std::byte* slots_;  // [slots, key_heads, state_floats_]
};

}  // namespace sluice::cpu
