#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "sluice/error.h"
#include "sluice/export.h"

namespace sluice {

// The busiest rank's load over the mean rank's, each summed over the layers. 1 is perfect.
struct Imbalance {
  double before = 1;  // with equal runs of experts, in order
  double after = 1;
};

// Writes a file for `expert_placement` that evens out `load`, [MoE layers][experts], over the
// ranks, with up to `redundant` more copies of hot experts in each layer. The file is replaced
// whole or not at all.
SLUICE_API Imbalance write_placement(const std::filesystem::path& file,
                                     const std::vector<std::vector<int64_t>>& load, int ep_size,
                                     int redundant = 0);

}  // namespace sluice
