#pragma once

#include "backend/cuda/buffer.h"
#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/gated_delta.h"

namespace sluice::cuda {

class CudaAttention : public Attention {
 public:
  CudaAttention(Context& context, const AttentionSpec& spec, const AttentionWeights& weights);

  void apply(const StepView& step, const CudaBuffer& projected, CudaBuffer& out);
  void copy_page(const PageCopy& copy);

 private:
  void carve_scratch(Carver& carver);

  const Context& context_;
  DeviceMemory rope_frequencies_;
  DeviceMemory q_norm_;
  DeviceMemory k_norm_;
  DeviceMemory pages_;
  AttentionView view_;
};

class CudaGatedDelta : public GatedDelta {
 public:
  CudaGatedDelta(Context& context, const DeltaSpec& spec, const DeltaWeights& weights);

  void apply(const StepView& step, const CudaBuffer& projected, CudaBuffer& out);

 private:
  void carve_scratch(Carver& carver);

  const Context& context_;
  DeviceMemory taps_;
  DeviceMemory rates_;
  DeviceMemory dt_bias_;
  DeviceMemory norm_;
  DeviceMemory conv_states_;
  DeviceMemory states_;
  DeltaView view_;
};

}  // namespace sluice::cuda
