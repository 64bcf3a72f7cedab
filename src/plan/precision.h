#pragma once

#include <cstdint>
#include <string>

#include "plan/plan.h"

namespace sluice {

enum class Quantize { kNone, kW8a8, kW4a8 };

// Throws PlanError unless it is "none", "w8a8" or "w4a8".
Quantize parse_quantize(const std::string& option);

// What `quantize` makes of a weight, on a device that has every format.
DType quantized_format(const Weight& weight, Quantize quantize);

// What the rank with the most holds: its own experts, and every other weight.
int64_t rank_weight_bytes(const ModelWeights& weights, const Plan& plan, Quantize quantize);

std::vector<ModulePlan> plan_draft_modules(const DraftWeights& weights, const Capabilities& device,
                                           Quantize quantize);

// Fills in the plan's modules, with their reasons.
void plan_precision(const Checkpoint& checkpoint, Quantize quantize, Plan& plan);

}  // namespace sluice
