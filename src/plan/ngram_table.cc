#include "plan/ngram_table.h"

#include "base/text.h"
#include "sluice/error.h"

namespace sluice {

void plan_ngram_table(const Checkpoint& checkpoint, const EngineOptions& options, Plan& plan) {
  const std::string& place = options.ngram_table;
  if (place != "auto" && place != "disk" && place != "memory")
    throw PlanError(concat("ngram_table is \"", place, "\"; it must be auto, disk or memory"));
  NgramTablePlan& table = plan.ngram_table;
  for (const LayerWeights& layer : checkpoint.weights.layers) {
    for (const Weight& shard : layer.ple.table) {
      const int scales = is_quantized(shard.stored) ? shard.stored_scaling.per_row(shard.cols) : 0;
      table.parameters += shard.size();
      table.bytes += shard.rows * (row_bytes(shard.stored, shard.cols) + int64_t{4} * scales);
    }
  }
  if (table.bytes == 0) return;
  table.in_memory = place == "memory";
  plan.reasons["ngram_table.location"] =
      place != "auto"
          ? "as requested"
          : concat("a token reads only ",
                   checkpoint.spec.ple.heads() * checkpoint.spec.ple_layers(),
                   " rows, which are fetched ahead from the checkpoint; keep that on an SSD");
}

void use_spare_memory_for_table(const EngineOptions& options, Plan& plan) {
  NgramTablePlan& table = plan.ngram_table;
  if (table.bytes == 0 || options.ngram_table != "auto" || options.gpu_memory_utilization ||
      plan.offload.cached_experts > 0)
    return;
  // An estimate may pretend that more is available than the device has.
  const int64_t available = std::min(plan.device.available_bytes, plan.device.total_bytes);
  if (2 * table.bytes > available / plan.memory.sharing_ranks - plan.memory.total_bytes()) return;
  table.in_memory = true;
  plan.memory.weight_bytes += table.bytes;
  plan.reasons["ngram_table.location"] =
      "it takes under half of the memory that nothing else needs";
}

}  // namespace sluice
