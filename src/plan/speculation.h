#pragma once

#include "plan/plan.h"

namespace sluice {

// Chooses where drafts come from. Call it once the model's own precision is planned.
// Without `affords_head`, an MTP head is used only on request.
void plan_speculation(const Checkpoint& checkpoint, const EngineOptions& options, bool affords_head,
                      Plan& plan);

}  // namespace sluice
