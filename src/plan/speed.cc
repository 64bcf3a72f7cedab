#include "plan/speed.h"

#include <algorithm>

#include "base/numbers.h"

namespace sluice {

// At best, a token's experts are spread evenly over the ranks. The CPU's ranks share one memory.
void plan_speed(const ModelSpec& spec, Plan& plan) {
  const bool has_own_memory = !plan.device.profile.uses_host_memory;
  const bool has_head = std::ranges::count(plan.modules, Role::kHead, &ModulePlan::role) > 0;
  for (const ModulePlan& module : plan.modules) {
    if (module.role == Role::kNgramTable || (module.role == Role::kExperts && plan.offload.on_cpu))
      continue;
    if (module.role == Role::kExperts) {
      plan.bytes_per_token += module.bytes / spec.moe.experts *
                              ceil_div(spec.moe.top_k, has_own_memory ? plan.ranks : 1);
    } else if (module.role != Role::kEmbedding || !has_head) {
      plan.bytes_per_token += module.bytes / (has_own_memory ? plan.tp_size : 1);
    }
  }
  plan.reasons["speed.bytes_per_token"] =
      "the weights that decoding one sequence reads from one memory";
  if (plan.offload.on_cpu)
    plan.reasons["speed.bytes_per_token"] += ", without the experts on the CPU";
  plan.reasons["speed.decode_limit_tok_s"] =
      plan.device.bytes_per_second > 0
          ? "a limit, not a forecast: the bandwidth over those bytes, for one sequence without "
            "drafts"
          : "the bandwidth is not known; `sluice plan` takes it as --device-bandwidth";
}

}  // namespace sluice
