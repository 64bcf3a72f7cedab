#include <cstdlib>

#include "backend/cpu/attention.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/gated_delta.h"
#include "backend/cpu/isa.h"
#include "backend/cpu/streams.h"
#include "base/host.h"
#include "moe/exchange.h"

namespace sluice::cpu {
namespace {

int64_t mixer_workspace_bytes(const Kernels& kernels, const ModelSpec& spec, int max_model_len,
                              int max_rows, int threads) {
  size_t bytes = CpuAttention::staged_bytes(kernels, spec.attention, max_model_len);
  if (spec.count(Mixer::kGatedDelta) > 0)
    bytes = std::max(bytes, CpuGatedDelta::staged_bytes(kernels, spec.delta, max_rows, threads));
  if (spec.attention.indexer.heads > 0)
    bytes += CpuIndexer::workspace_bytes(spec.attention.indexer, max_model_len, max_rows, threads);
  return static_cast<int64_t>(bytes + stream_workspace_bytes(spec.hyper, max_rows));
}

DeviceProfile device_profile(const Kernels& kernels) {
  return {.name = "cpu",
          .uses_host_memory = true,
          .weight_formats = {DType::kBf16, DType::kF16, DType::kF32, DType::kInt8, DType::kFp8,
                             DType::kGroupedInt8, DType::kInt6, DType::kInt5, DType::kInt4,
                             DType::kW4a8, DType::kFp4, DType::kLut4},
          .rotates_inputs = true,
          .kv_dtype = DType::kBf16,
          .conv_dtype = DType::kF32,
          .activation_bytes = 4,
          .default_batched_tokens = 1024,
          .default_sequences = 16,
          // Chunks that take less would spend most of the time on reading the experts.
          .default_inter_token_ms = 1000,
          .head_dim_granule = 2,
          .value_dim_granule = kernels.panel_width,
          .weight_row_granule = kernels.panel_width,
          .delta_state_floats = kernels.delta_state_floats,
          .mixer_workspace_bytes = std::bind_front(mixer_workspace_bytes, std::cref(kernels)),
          .exchange = {.max_ranks = kMaxHostRanks,
                       .max_fused_ranks = kMaxHostRanks,
                       .fuses_any_wire = true,
                       .fuses_mixed_experts = true,
                       .decodes_rows = true,
                       .max_normal_int8_ranks = kAnySize,
                       .max_low_latency_int8_ranks = kAnySize,
                       .low_latency_rows = 32,
                       .buffer_bytes = exchange_buffer_bytes},
          .outlives_peers = true,
          .optional_ops = {kHyperConnectionOp, kIndexerOp, kPleOp, kSigmoidGateOp},
          .indexer_page_bytes = CpuIndexer::page_bytes};
}

}  // namespace

Device find_device() {
  const char* forced = std::getenv("SLUICE_CPU_ISA");  // NOLINT(concurrency-mt-unsafe)
  const bool is_forced = forced != nullptr && *forced != '\0';
  const std::vector<Isa> isas = known_isas();
  const Isa isa = is_forced ? isa_named(forced) : *std::ranges::find_if(isas, &Isa::supported);
  return {.profile = device_profile(*isa.kernels),
          .isa = std::string(isa.name),
          .reason = is_forced ? "SLUICE_CPU_ISA asks for it" : "the best set that this CPU can run",
          .host_cpus = usable_cpus(),
          .available_bytes = available_memory(),
          .total_bytes = total_memory(),
          .numa_nodes = even_numa_nodes()};
}

}  // namespace sluice::cpu
