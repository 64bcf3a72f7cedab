#include "spec/dispatch.h"

#include <algorithm>

namespace sluice {

std::string_view wire_name(WireFormat format) {
  constexpr std::array kNames = {"bf16", "int8", "fp8", "mxfp8", "mxfp4"};
  return kNames.at(static_cast<size_t>(format));
}

std::string_view mode_name(DispatchMode mode) {
  return mode == DispatchMode::kNormal ? "normal" : "low_latency";
}

Placement Placement::contiguous(int experts, int ranks) {
  Placement placement;
  placement.experts_of_rank.resize(ranks);
  for (int expert = 0; expert < experts; ++expert)
    placement.experts_of_rank[expert * ranks / experts].push_back(expert);
  return placement;
}

int Placement::max_local_experts() const {
  size_t largest = 0;
  for (const std::vector<int>& experts : experts_of_rank)
    largest = std::max(largest, experts.size());
  return static_cast<int>(largest);
}

std::vector<int> Placement::owners_seen_from(int rank, int experts) const {
  std::vector<std::vector<int>> holders(experts);
  for (int holder = 0; holder < ranks(); ++holder) {
    for (const int expert : experts_of_rank[holder]) holders[expert].push_back(holder);
  }
  std::vector<int> owners(experts);
  for (int expert = 0; expert < experts; ++expert) {
    const std::vector<int>& copies = holders[expert];
    const bool has_copy = std::ranges::count(copies, rank) > 0;
    owners[expert] = has_copy ? rank : copies[(rank + expert) % copies.size()];
  }
  return owners;
}

}  // namespace sluice
