#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "spec/dispatch.h"

namespace sluice {

struct PlacementShape {
  int layers = 0;  // those with routed experts
  int experts = 0;
  int ranks = 0;
};

// Reads our placement file or vllm-ascend's expert map. Each rank's experts come back in rising
// order, once each. Throws PlanError unless it has this shape and places every expert.
std::vector<Placement> read_placements(const std::filesystem::path& file,
                                       const PlacementShape& shape);

// The text of a placement file.
std::string placements_json(const std::vector<Placement>& placements);

}  // namespace sluice
