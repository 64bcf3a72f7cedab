#include "plan/balance.h"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

#include "base/files.h"
#include "base/text.h"
#include "plan/placement_file.h"
#include "sluice/placement.h"

namespace sluice {
namespace {

std::vector<int> numbers_below(size_t count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

// Each further copy goes to the expert whose copies are busiest.
std::vector<int> count_copies(std::span<const int64_t> load, int ranks, int redundant) {
  std::vector<int> copies(load.size(), 1);
  const std::vector<int> experts = numbers_below(load.size());
  const auto need = [&](int expert) {
    return copies[expert] == ranks ? -1 : load[expert] * ranks / copies[expert];
  };
  for (int given = 0; given < redundant; ++given) {
    const int hottest = *std::ranges::max_element(experts, {}, need);
    if (copies[hottest] == ranks) break;
    ++copies[hottest];
  }
  return copies;
}

// Hottest first, each expert's copies go to the ranks that hold the fewest, and then the lightest.
Placement deal_experts(std::span<const int64_t> load, const std::vector<int>& copies, int ranks) {
  const auto share = [&](int expert) { return load[expert] * ranks / copies[expert]; };
  std::vector<int> experts = numbers_below(load.size());
  std::ranges::sort(experts, {}, [&](int expert) { return std::pair(-share(expert), expert); });

  Placement placement;
  placement.experts_of_rank.resize(ranks);
  std::vector<int64_t> dealt(ranks);
  std::vector<int> takers = numbers_below(ranks);
  for (const int expert : experts) {
    std::ranges::sort(takers, {}, [&](int rank) {
      return std::tuple(placement.experts_of_rank[rank].size(), dealt[rank], rank);
    });
    for (const int rank : std::span(takers).first(copies[expert])) {
      placement.experts_of_rank[rank].push_back(expert);
      dealt[rank] += share(expert);
    }
  }
  return placement;
}

// Swaps experts out of the busiest rank while that helps. Those with several copies stay, since
// moving one would change which ranks send to the others.
void swap_until_settled(Placement& placement, std::span<const int64_t> load,
                        const std::vector<int>& copies) {
  const int ranks = placement.ranks();
  std::vector<int64_t> totals = rank_loads(placement, load);
  struct Swap {
    int64_t gain = 0;
    int rank = 0;
    int* given = nullptr;
    int* taken = nullptr;
  };
  while (true) {
    const auto busiest = std::ranges::max_element(totals) - totals.begin();
    Swap best;
    for (int rank = 0; rank < ranks; ++rank) {
      const int64_t gap = totals[busiest] - totals[rank];
      for (int& given : placement.experts_of_rank[busiest]) {
        for (int& taken : placement.experts_of_rank[rank]) {
          if (copies[given] > 1 || copies[taken] > 1) continue;
          const int64_t moved = (load[given] - load[taken]) * ranks;
          const int64_t gain = std::min(moved, gap - moved);
          if (gain > best.gain) best = {gain, rank, &given, &taken};
        }
      }
    }
    if (best.given == nullptr) return;
    const int64_t moved = (load[*best.given] - load[*best.taken]) * ranks;
    totals[busiest] -= moved;
    totals[best.rank] += moved;
    std::swap(*best.given, *best.taken);
  }
}

int64_t busiest_load(const Placement& placement, std::span<const int64_t> load) {
  return std::ranges::max(rank_loads(placement, load));
}

void check_balance_request(const std::vector<std::vector<int64_t>>& load, int ranks,
                           int redundant) {
  constexpr int kMaxRanks = 1024;
  constexpr int64_t kMaxLayerLoad = int64_t{1} << 50;  // so that sums over the ranks fit
  if (ranks < 1 || ranks > kMaxRanks) {
    throw PlanError(concat("ep_size is ", ranks, "; it must be from 1 to ", kMaxRanks));
  }
  if (redundant < 0) throw PlanError(concat("redundant is ", redundant, "; it must be 0 or more"));
  if (load.empty() || load[0].empty()) throw PlanError("the load has no experts");
  bool is_idle = true;
  for (size_t layer = 0; layer < load.size(); ++layer) {
    if (load[layer].size() != load[0].size()) {
      throw PlanError(concat("the load has ", load[layer].size(), " experts in layer ", layer,
                             " and ", load[0].size(), " in layer 0"));
    }
    int64_t total = 0;
    for (const int64_t count : load[layer]) {
      if (count < 0 || count > kMaxLayerLoad - total) {
        throw PlanError(concat("the load has a count of ", count, " in layer ", layer,
                               "; counts must be 0 or more, and a layer's sum at most 2^50"));
      }
      total += count;
    }
    is_idle = is_idle && total == 0;
  }
  if (is_idle) throw PlanError("the load is all zeros; run some requests first");
}

}  // namespace

std::vector<int64_t> rank_loads(const Placement& placement, std::span<const int64_t> load) {
  const int experts = static_cast<int>(load.size());
  std::vector<int64_t> totals(placement.ranks());
  for (int source = 0; source < placement.ranks(); ++source) {
    const std::vector<int> owners = placement.owners_seen_from(source, experts);
    for (int expert = 0; expert < experts; ++expert) totals[owners[expert]] += load[expert];
  }
  return totals;
}

Placement balance_experts(std::span<const int64_t> load, int ranks, int redundant) {
  const std::vector<int> copies = count_copies(load, ranks, redundant);
  Placement dealt = deal_experts(load, copies, ranks);
  swap_until_settled(dealt, load, copies);

  // Copies can spoil a load that is already even.
  Placement plain = Placement::contiguous(static_cast<int>(load.size()), ranks);
  swap_until_settled(plain, load, std::vector(load.size(), 1));

  Placement best = busiest_load(dealt, load) <= busiest_load(plain, load) ? dealt : plain;
  for (std::vector<int>& experts : best.experts_of_rank) std::ranges::sort(experts);
  return best;
}

Imbalance write_placement(const std::filesystem::path& file,
                          const std::vector<std::vector<int64_t>>& load, int ep_size,
                          int redundant) {
  check_balance_request(load, ep_size, redundant);
  const Placement contiguous = Placement::contiguous(static_cast<int>(load[0].size()), ep_size);
  std::vector<Placement> placements;
  double mean = 0;
  double before = 0;
  double after = 0;
  for (const std::vector<int64_t>& layer : load) {
    placements.push_back(balance_experts(layer, ep_size, redundant));
    mean += static_cast<double>(std::reduce(layer.begin(), layer.end()));
    before += static_cast<double>(busiest_load(contiguous, layer));
    after += static_cast<double>(busiest_load(placements.back(), layer));
  }
  replace_file(file, placements_json(placements));
  return {.before = before / mean, .after = after / mean};
}

}  // namespace sluice
