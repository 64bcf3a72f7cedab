#pragma once

#include "plan/plan.h"

namespace sluice {

// Throws PlanError if the model, in the plan's formats, is beyond the kernels of the plan's device.
void check_support(const Checkpoint& checkpoint, const Plan& plan);

}  // namespace sluice
