#pragma once

#include <set>

#include "plan/plan.h"

namespace sluice {

// Throws PlanError if the options are misspelt, or need experts.
void check_dense_options(const EngineOptions& options);

// Chooses the path, the dispatch mode and the wire formats: all of a MoePlan but its placements.
MoePlan plan_exchange(const Device& device, const std::set<DType>& expert_formats, int ranks,
                      const EngineOptions& options, Reasons& reasons);

}  // namespace sluice
