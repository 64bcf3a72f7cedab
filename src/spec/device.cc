#include "spec/device.h"

#include <algorithm>
#include <bit>

namespace sluice {

int Capabilities::stored_head_dim(int head_dim) const {
  if (least_head_dim == 0) return head_dim;
  return std::max(least_head_dim, static_cast<int>(std::bit_ceil(static_cast<unsigned>(head_dim))));
}

Capabilities cpu_capabilities() {
  return {.name = "cpu",
          .weight_formats = {DType::kBf16, DType::kF16, DType::kF32, DType::kInt8},
          .kv_dtype = DType::kBf16,
          .conv_dtype = DType::kF32,
          .activation_bytes = 4,
          .default_batched_tokens = 1024,
          .default_sequences = 16};
}

Capabilities cuda_capabilities() {
  return {.name = "cuda",
          .weight_formats = {DType::kBf16, DType::kInt8},
          .kv_dtype = DType::kBf16,
          .conv_dtype = DType::kBf16,
          .activation_bytes = 2,
          .default_batched_tokens = 8192,
          .default_sequences = 256,
          .max_head_dim = 256,
          .max_delta_key_dim = 128,
          .max_conv_width = 4,
          .max_experts = 1023,
          .max_top_k = 31,
          .max_hidden_size = 16384,
          .max_row_width = 48 << 10,
          .mixes_gate_and_up = false,
          .least_head_dim = 64,
          .least_delta_key_dim = 128,
          .delta_value_granule = 64,
          .expert_value_bytes = 7,
          .runtime_bytes = 1LL << 30};
}

}  // namespace sluice
