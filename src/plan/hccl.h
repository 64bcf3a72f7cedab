#pragma once

#include "plan/plan.h"

namespace sluice {

// Narrows `moe` to what CANN's operators take for this model, and HCCL's window holds: whether it
// fuses, how small steps travel, and how many tokens go in one call. Throws PlanError.
void fit_to_hccl(const ModelSpec& spec, const EngineOptions& options, const Device& device,
                 MoePlan& moe, Reasons& reasons);

}  // namespace sluice
