#pragma once

#include "plan/plan.h"

namespace sluice {

// Chooses where drafts come from. Call it once the model's own precision is planned.
void plan_speculation(const Checkpoint& checkpoint, const EngineOptions& options, Plan& plan);

}  // namespace sluice
