#pragma once

#include "base/sha256.h"
#include "plan/plan.h"

namespace sluice {

// Covers all that decides the bits in the caches, but for the tokens: the model's files and config,
// the plan's precisions and layouts, the device, and the code that is running.
Digest cache_identity(const Checkpoint& checkpoint, const Plan& plan);

}  // namespace sluice
