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

// For ModelWeights, DraftWeights or VisionWeights.
template <typename Weights>
std::vector<TensorPlan> plan_tensors(const Weights& weights, const Plan& plan, Quantize quantize);

// Fills in the plan's tensors and modules, with their reasons.
void plan_precision(const Checkpoint& checkpoint, Quantize quantize, Plan& plan);

}  // namespace sluice
