#pragma once

#include "plan/plan.h"

namespace sluice {

// Sets `plan.execution`, from the ranks, the MoE path and the speculation that the plan has so far.
void plan_execution(const EngineOptions& options, Plan& plan);

}  // namespace sluice
