#pragma once

#include "plan/plan.h"
#include "sluice/error.h"

namespace sluice {

struct MemoryShortfall : PlanError {
  using PlanError::PlanError;
};

// Fills in the limits and the memory of a plan whose precision is chosen, with their reasons.
// What the user set is obeyed or refused; the rest shrinks to fit.
void plan_sizes(const Checkpoint& checkpoint, const EngineOptions& options, Plan& plan);

}  // namespace sluice
