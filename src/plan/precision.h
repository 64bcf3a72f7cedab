#pragma once

#include <cstdint>

#include "plan/plan.h"

namespace sluice {

// What the rank with the most holds: its own experts, and every other weight.
int64_t rank_weight_bytes(const ModelWeights& weights, const Plan& plan, bool to_w8a8);

// Fills in the plan's modules, with their reasons.
void plan_precision(const Checkpoint& checkpoint, bool to_w8a8, Plan& plan);

}  // namespace sluice
