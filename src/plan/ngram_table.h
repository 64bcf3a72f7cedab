#pragma once

#include "plan/plan.h"

namespace sluice {

// Sizes the table, and puts it in memory only if that is asked for. Call it before `plan_sizes`.
void plan_ngram_table(const Checkpoint& checkpoint, const EngineOptions& options, Plan& plan);

// After `plan_sizes`: moves the table into memory that nothing else needs, if there is plenty.
void use_spare_memory_for_table(const EngineOptions& options, Plan& plan);

}  // namespace sluice
