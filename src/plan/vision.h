#pragma once

#include "plan/precision.h"

namespace sluice {

// How many tokens one image may have, in order of preference. Empty if no image is to be taken.
std::vector<int> image_token_choices(const Checkpoint& checkpoint, const EngineOptions& options);

// Throws PlanError if the device cannot run the tower.
VisionPlan plan_vision(const VisionWeights& tower, const Plan& plan, Quantize quantize,
                       int max_tokens);

// `obstacle` is why the first of the choices was not taken.
void explain_vision(const Checkpoint& checkpoint, const EngineOptions& options,
                    const std::string& obstacle, Plan& plan);

// What the tower's back end is made for.
Plan tower_plan(Plan plan);

}  // namespace sluice
