#include "backend/cpu/expert_cache.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "checkpoint/read_ahead.h"

namespace sluice::cpu {
namespace {

constexpr int64_t kWaveBytes = 16 << 20;
constexpr int64_t kBytesAhead = ReadAhead::kRingBytes * 3 / 4;
// A use counts half once the layer has had this many more rows for each of its experts.
constexpr float kHalfLifeRows = 8;

constexpr std::array kFfnParts = {&FfnWeights::gate, &FfnWeights::up, &FfnWeights::down};

}  // namespace

ExpertCache::ExpertCache(Context& context, std::vector<FfnWeights> experts, int slots,
                         ExpertCacheStats& stats)
    : context_(context),
      experts_(std::move(experts)),
      stats_(stats),
      slot_of_expert_(experts_.size(), kNone),
      expert_of_slot_(slots, kNone),
      uses_(experts_.size()) {
  const FfnWeights& first = experts_.front();
  const auto stored_bytes = [](const Weight& weight) { return weight.bytes(weight.stored); };
  const int64_t bytes =
      stored_bytes(first.gate) + stored_bytes(first.up) + stored_bytes(first.down);
  wave_size_ = std::clamp<int64_t>(kWaveBytes / bytes, 1, ceil_div(slots, 4));
  waves_ahead_ = std::max<size_t>(1, kBytesAhead / bytes / wave_size_);
  std::vector<Weight> shapes;
  for (int slot = 0; slot < slots; ++slot)
    shapes.insert(shapes.end(), {first.gate, first.up, first.down});
  matrices_ = allocate_matrices(context, shapes);
}

void ExpertCache::run(std::span<ExpertBatch> batches,
                      FunctionRef<void(std::span<ExpertBatch>)> compute) {
  std::ranges::sort(batches, {}, [&](const ExpertBatch& batch) {
    return std::pair(!holds(batch.expert), batch.expert);
  });
  count_uses(batches);
  const auto compute_while = [&](auto is_ready) {
    const auto end = std::ranges::find_if_not(batches, is_ready, &ExpertBatch::expert);
    if (end != batches.begin()) compute({batches.begin(), end});
    batches = {end, batches.end()};
  };
  for (size_t index = 0; index < waves_ahead_; ++index) prefetch(wave(index));
  compute_while([&](int expert) { return holds(expert); });
  for (size_t index = 0; !batches.empty(); ++index) {
    load(wave(index));
    prefetch(wave(index + waves_ahead_));
    compute_while([&](int expert) { return holds(expert); });
  }
}

void ExpertCache::count_uses(std::span<const ExpertBatch> batches) {
  missing_.clear();
  size_t rows = 0;
  for (int previous = kNone; const auto& [expert, own_rows] : batches) {
    if (expert >= std::ssize(experts_)) continue;
    rows += own_rows.size();
    uses_[expert] += static_cast<float>(own_rows.size());
    if (std::exchange(previous, expert) == expert) continue;
    ++stats_.uses;
    if (!holds(expert)) missing_.push_back(expert);
  }
  stats_.reads += std::ssize(missing_);
  // At most a half at once, so that a long prompt still shows what it favoured.
  const float age = static_cast<float>(rows) / static_cast<float>(uses_.size()) / kHalfLifeRows;
  const float kept = std::exp2(-std::min(age, 1.0F));
  for (float& count : uses_) count = count < 1e-9F ? 0 : count * kept;
}

std::span<const int> ExpertCache::wave(size_t index) const {
  const std::span rest = std::span(missing_).subspan(std::min(index * wave_size_, missing_.size()));
  return rest.first(std::min(wave_size_, rest.size()));
}

void ExpertCache::prefetch(std::span<const int> experts) const {
  for (const int expert : experts) {
    for (const auto part : kFfnParts) {
      const Weight& weight = experts_[expert].*part;
      weight.source->prefetch(0, weight.rows);
    }
  }
}

void ExpertCache::load(std::span<const int> experts) {
  std::vector<int> slots(expert_of_slot_.size());
  std::iota(slots.begin(), slots.end(), 0);
  std::ranges::partial_sort(slots, slots.begin() + std::ssize(experts), {}, [&](int index) {
    return expert_of_slot_[index] == kNone ? -1 : uses_[expert_of_slot_[index]];
  });
  std::vector<Packing> packings;
  for (auto next = slots.begin(); const int expert : experts) {
    const int evicted = std::exchange(expert_of_slot_[*next], expert);
    if (evicted != kNone) slot_of_expert_[evicted] = kNone;
    slot_of_expert_[expert] = *next++;
    for (size_t part = 0; part < kFfnParts.size(); ++part)
      packings.push_back({&(experts_[expert].*kFfnParts[part]), matrices(expert) + part});
  }
  pack_into(context_, packings);
}

}  // namespace sluice::cpu
