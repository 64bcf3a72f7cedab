#pragma once

// It needs no CUDA, and is built into the engine as well as the plugin.

#include "backend/cuda/kernels/limits.h"
#include "base/text.h"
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

// For plans without a GPU. The memory is about what the driver leaves.
inline std::vector<Device> assumed_devices() {
  struct Model {
    std::vector<std::string> names;
    int capability;
    int64_t gibibytes = 0;
    int64_t gigabytes_per_second = 0;
  };
  const std::vector<Model> models = {{{"h100", "sm90", "h800"}, 90, 79, 3350},
                                     {{"h200"}, 90, 139, 4800},
                                     {{"h20"}, 90, 95, 4000},
                                     {{"a100", "sm80", "a800"}, 80, 79, 2039},
                                     {{"a100-40gb"}, 80, 39, 1555},
                                     {{"l40s", "l40"}, 89, 44, 864},
                                     {{"l4"}, 89, 22, 300},
                                     {{"a10", "a10g"}, 86, 22, 600},
                                     {{"rtx3090", "3090"}, 86, 23, 936},
                                     {{"rtx4090", "4090"}, 89, 23, 1008},
                                     {{"rtx5090", "5090"}, 120, 31, 1792},
                                     {{"t4", "sm75", "rtx2080ti"}, 75},
                                     {{"v100", "sm70"}, 70},
                                     {{"p40"}, 61}};
  std::vector<Device> devices;
  for (const Model& model : models) {
    Device& device = devices.emplace_back();
    device.profile = device_profile();
    device.isa = model.capability == 90 ? "sm90" : "sm80";
    device.reason = concat(model.names.front(), " with ", model.gibibytes, " GiB is assumed");
    device.total_bytes = model.gibibytes << 30;
    device.models = model.names;
    device.bytes_per_second = model.gigabytes_per_second * 1'000'000'000;
    if (model.capability < 80)
      device.refusal = concat("its compute capability is ", model.capability / 10.0,
                              ", and 8 or later is needed");
  }
  return devices;
}

}  // namespace sluice::cuda
