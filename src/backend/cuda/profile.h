#pragma once

// It needs no CUDA, and is built into the engine as well as the plugin.

#include "backend/cuda/kernels/limits.h"
#include "spec/device.h"

namespace sluice::cuda {

// A step's worth of remote tokens and of results; NCCL also needs results on their way out and in.
inline int64_t exchange_bytes(const ModelSpec& spec, const MoePlan& moe, int /*ranks*/,
                              int max_rows) {
  const int64_t result_copies = moe.fused ? 1 : 3;
  return int64_t{max_rows} * spec.hidden_size * (3 + 2 * result_copies * spec.moe.active_experts());
}

inline DeviceProfile device_profile() {
  return {.name = "cuda",
          .visibility_hint = "CUDA_VISIBLE_DEVICES",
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
          .records_graphs = true,
          .overlaps_launches = true,
          .runs_ahead = true,
          .min_head_dim = 64,
          .weight_row_granule = 64,
          .weight_line_bytes = 128,
          .min_delta_key_dim = 128,
          .delta_value_granule = 64,
          .stored_conv_width = 4,
          .expert_value_bytes = 7,
          .runtime_bytes = 1LL << 30,
          .exchange = {.max_ranks = kMaxCudaRanks,
                       .max_fused_ranks = kMaxCudaRanks,
                       .min_unfused_ranks = 2,
                       .unfused_takes_bf16 = false,
                       .fuses_through_memory = true,
                       .fuses_mixed_experts = true,
                       .max_normal_int8_ranks = kAnySize,
                       .max_low_latency_int8_ranks = kAnySize,
                       .low_latency_rows = kAnySize,
                       .sends_counts = false,
                       .buffer_bytes = exchange_bytes}};
}

// For plans without a GPU.
inline std::vector<Device> assumed_devices() {
  return {{.profile = device_profile(),
           .isa = "sm90",
           .reason = "an H100 with 80 GB is assumed",
           .total_bytes = 79LL << 30}};
}

}  // namespace sluice::cuda
