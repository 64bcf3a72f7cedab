#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "spec/dispatch.h"

namespace sluice {

// What each rank computes if every rank sends each expert its `load` of rows.
std::vector<int64_t> rank_loads(const Placement& placement, std::span<const int64_t> load);

// Lightens the busiest rank of one layer, with up to `redundant` more copies of hot experts. It is
// never busier than under the contiguous placement, and the ranks' expert counts differ by at most
// one.
Placement balance_experts(std::span<const int64_t> load, int ranks, int redundant);

}  // namespace sluice
