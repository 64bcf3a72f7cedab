#include "spec/device.h"

#include <algorithm>
#include <array>
#include <bit>

#include "base/numbers.h"

namespace sluice {
namespace {

Capabilities ascend_capabilities(DType half, const ExchangeCapabilities& exchange) {
  return {.name = "ascend",
          .weight_formats = {half, DType::kInt8},
          .kv_dtype = half,
          .conv_dtype = half,
          .activation_bytes = 2,
          .default_batched_tokens = 4096,
          .default_sequences = 128,
          .max_head_dim = 512,
          .max_delta_key_dim = 512,
          .max_experts = 1024,
          .max_top_k = 16,
          .max_hidden_size = 65535,
          .max_row_width = 65535,
          .mixes_gate_and_up = false,
          .mixes_experts = false,
          .max_delta_value_dim = 512,
          .max_heads = 256,
          .max_heads_per_kv = 64,
          .min_conv_width = 2,
          .chains_operators = true,
          .head_dim_granule = 16,
          .expert_granule = 32,
          .spare_state_slots = 1,
          .least_state_slots = 8,
          .expert_value_bytes = 7,
          // HCCL's windows, the operators' workspaces, and scratch memory at the worst skew.
          .runtime_bytes = 4LL << 30,
          .stacks_experts_alike = true,
          .exchange = exchange};
}

// Between hosts, which have eight chips each, normal mode carries only BF16.
constexpr ExchangeCapabilities kA2Exchange = {.max_ranks = 384,
                                              .max_normal_int8_ranks = 8,
                                              .max_low_latency_int8_ranks = kAnySize,
                                              .low_latency_rows = 256,
                                              .least_dispatched_hidden = 32,
                                              .most_dispatched_hidden = 10240,
                                              .full_mesh = true};
constexpr ExchangeCapabilities kA3Exchange = {.max_ranks = 768,
                                              .max_fused_ranks = 32,
                                              .max_normal_int8_ranks = kAnySize,
                                              .max_low_latency_int8_ranks = kAnySize,
                                              .low_latency_rows = 512,
                                              .min_fused_ranks = 2,
                                              .least_dispatched_hidden = 1024,
                                              .most_dispatched_hidden = 8192};
// INT8 in low-latency mode has not been confirmed on hardware.
constexpr ExchangeCapabilities kA5Exchange = {.max_ranks = 1024,
                                              .max_normal_int8_ranks = kAnySize,
                                              .low_latency_rows = 512,
                                              .least_dispatched_hidden = 1024,
                                              .most_dispatched_hidden = 8192};
constexpr ExchangeCapabilities kLeastAscendExchange = {.max_ranks = 8, .low_latency_rows = 256};

struct AscendChip {
  std::string_view soc_prefix;
  std::string_view name;
  DType half;
  ExchangeCapabilities exchange;
};

constexpr std::array<AscendChip, 4> kAscendChips = {{
    {"Ascend910B", "a2", DType::kBf16, kA2Exchange},
    {"Ascend910_93", "a3", DType::kBf16, kA3Exchange},
    {"Ascend950", "a5", DType::kBf16, kA5Exchange},
    {"Ascend310P", "310p", DType::kF16, kLeastAscendExchange},
}};

}  // namespace

bool Capabilities::takes(DType format) const {
  return std::ranges::count(weight_formats, format) > 0;
}

DType Capabilities::half_dtype() const { return takes(DType::kBf16) ? DType::kBf16 : DType::kF16; }

int Capabilities::stored_head_dim(int head_dim) const {
  if (least_head_dim == 0) return round_up(head_dim, head_dim_granule);
  return std::max(least_head_dim, static_cast<int>(std::bit_ceil(static_cast<unsigned>(head_dim))));
}

Capabilities cpu_capabilities() {
  return {.name = "cpu",
          .weight_formats = {DType::kBf16, DType::kF16, DType::kF32, DType::kInt8, DType::kFp8,
                             DType::kInt4, DType::kW4a8, DType::kFp4},
          .rotates_inputs = true,
          .kv_dtype = DType::kBf16,
          .conv_dtype = DType::kF32,
          .activation_bytes = 4,
          .default_batched_tokens = 1024,
          .default_sequences = 16,
          .head_dim_granule = 2,
          .exchange = {.max_ranks = kMaxCpuRanks,
                       .max_fused_ranks = kMaxCpuRanks,
                       .fuses_any_wire = true,
                       .fuses_mixed_experts = true,
                       .decodes_rows = true,
                       .max_normal_int8_ranks = kAnySize,
                       .max_low_latency_int8_ranks = kAnySize,
                       .low_latency_rows = 32}};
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
          .weight_row_granule = 64,
          .weight_line_bytes = 128,
          .least_delta_key_dim = 128,
          .delta_value_granule = 64,
          .least_conv_width = 4,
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
                       .sends_counts = false}};
}

Device ascend_device(std::string_view soc_name) {
  for (const AscendChip& chip : kAscendChips) {
    if (!soc_name.starts_with(chip.soc_prefix)) continue;
    Capabilities capabilities = ascend_capabilities(chip.half, chip.exchange);
    capabilities.chunks_delta_rule = chip.name == "a5";
    // Of A5, Dispatch V2 is documented for the 950DT only.
    if (soc_name.starts_with("Ascend950PR")) capabilities.exchange.most_dispatched_hidden = 0;
    return {.capabilities = capabilities,
            .isa = std::string(chip.name),
            .reason = "the chip is an " + std::string(soc_name)};
  }
  return {.capabilities = ascend_capabilities(DType::kF16, kLeastAscendExchange),
          .isa = "unknown",
          .reason = "the chip could not be identified",
          .query_failed = true};
}

}  // namespace sluice
