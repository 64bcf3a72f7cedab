#pragma once

#include <vector>

#include "backend/cpu/context.h"

namespace sluice::cpu {

class CpuPle : public Ple {
 public:
  CpuPle(Context& context, const HyperConnectionSpec& streams, const PleSpec& spec,
         const PleWeights& weights, CacheStore& cache);

  void apply(const Step& step, const CpuBuffer& projected, const CpuBuffer& streams) const;

 private:
  // Adds the gated value to the streams, and puts the convolution's input in the keys' place.
  void gate(float* projected, float* streams, float* scratch) const;
  // The convolution's input at a position up to the sequence's last; null before the first.
  const float* input_at(const Step& step, const StepSequence& sequence, const CpuBuffer& projected,
                        int position) const;
  float* saved(int slot, int position) const;

  Context& context_;
  HyperConnectionSpec streams_;
  PleSpec spec_;
  std::vector<float> key_norm_;
  std::vector<float> query_norm_;
  std::vector<float> conv_norm_;
  std::vector<float> taps_;  // [width, channels]
  float* slots_;             // [slots, position % conv_history, channels]
};

}  // namespace sluice::cpu
