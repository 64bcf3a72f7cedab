#pragma once

#include <vector>

#include "plan/plan.h"

namespace sluice {

// Groups the weights by role and stored dtype, and chooses what each group is computed in.
std::vector<ModulePlan> plan_modules(const ModelWeights& weights, const Capabilities& device,
                                     bool to_w8a8);

// Fills in the plan's modules and MoE, with their reasons.
void plan_precision(const Checkpoint& checkpoint, bool to_w8a8, Plan& plan);

}  // namespace sluice
