#include "plan/execution.h"

#include <initializer_list>

#include "base/text.h"

namespace sluice {
namespace {

struct Obstacle {
  bool is_present;
  const char* reason;
};

}  // namespace

void plan_execution(const EngineOptions& options, Plan& plan) {
  const DeviceProfile& device = plan.device.profile;
  const auto choose = [&](const char* name, bool is_available, bool is_wanted,
                          std::initializer_list<Obstacle> obstacles) {
    std::string& reason = plan.reasons[concat("execution.", name)];
    reason = !is_available ? device.name + " does not have it"
             : !is_wanted  ? "as requested"
                           : "the default for " + device.name;
    if (!is_available || !is_wanted) return false;
    for (const Obstacle& obstacle : obstacles) {
      if (!obstacle.is_present) continue;
      reason = obstacle.reason;
      return false;
    }
    return true;
  };
  const bool has_ranks = plan.ranks > 1;
  const Obstacle host_experts = {plan.offload.on_cpu, "the CPU runs the experts in every layer"};
  plan.execution = {.graphs = choose("graphs", device.records_graphs, !options.enforce_eager,
                                     {host_experts,
                                      {has_ranks && plan.moe && !plan.moe->fused,
                                       "on the unfused path the host waits in every layer"}}),
                    .overlap_launches = choose("overlap_launches", device.overlaps_launches,
                                               options.overlap_launches, {}),
                    .async_scheduling = choose(
                        "async_scheduling", device.runs_ahead, options.async_scheduling,
                        {host_experts,
                         {has_ranks, "it needs a single rank"},
                         {plan.speculation.tokens > 0, "drafts depend on the token before them"}})};
}

}  // namespace sluice
