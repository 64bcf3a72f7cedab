#pragma once

#include "backend/cuda/buffer.h"
#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/gated_delta.h"

namespace sluice::cuda {

class CudaAttention : public Attention {
 public:
  CudaAttention(Context& context, const AttentionSpec& spec, const AttentionWeights& weights,
                CacheStore& cache);

  void apply(const StepView& step, bool only_stores, const CudaBuffer& projected, CudaBuffer& out);

 private:
  void lay_out_scratch(BumpAllocator& allocator);

  const Context& context_;
  DeviceMemory rope_frequencies_;
  DeviceMemory rope_axes_;
  DeviceMemory q_norm_;
  DeviceMemory k_norm_;
  AttentionView view_;
};

class CudaGatedDelta : public GatedDelta {
 public:
  CudaGatedDelta(Context& context, const DeltaSpec& spec, const DeltaWeights& weights,
                 CacheStore& cache);

  void apply(const StepView& step, const CudaBuffer& projected, CudaBuffer& out);

 private:
  void lay_out_scratch(BumpAllocator& allocator);

  const Context& context_;
  DeviceMemory taps_;
  DeviceMemory rates_;
  DeviceMemory dt_bias_;
  DeviceMemory norm_;
  DeltaView view_;
};

}  // namespace sluice::cuda
