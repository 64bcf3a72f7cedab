#pragma once

#include "backend/cuda/kernels/gated_delta.h"
#include "backend/cuda/kernels/math.cuh"

namespace sluice::cuda {

inline constexpr int kConvHistory = kDeltaConvWidth - 1;

// A chunk's products round each value several times over, which BF16 is too coarse for. Queries and
// keys have unit length, and the rest is the size of an activation, so the range is enough.
inline constexpr Half kChunkHalf = Half::kF16;

struct DeltaGates {
  float log_decay = 0;
  float beta = 0;
};

__device__ inline DeltaGates gates_of(const DeltaView& layer, const Bf16* projected_row, int head) {
  const Bf16* gates = projected_row + layer.channels() + layer.output_width();
  const float x = widen(gates[layer.value_heads + head]) + layer.dt_bias[head];
  const float softplus = x > 20 ? x : log1pf(expf(x));
  return {-layer.rates[head] * softplus, sigmoid(widen(gates[head]))};
}

}  // namespace sluice::cuda
