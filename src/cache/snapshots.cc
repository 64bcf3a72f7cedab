#include "cache/snapshots.h"

#include <utility>

namespace sluice {

int32_t Snapshots::take(bool evicts_likely) {
  if (free_.available() > 0) return free_.take();
  const auto value = [](const Snapshot& of) { return std::pair(of.point.likely, of.last_use); };
  Snapshot* victim = nullptr;
  for (Snapshot& snapshot : by_slot_) {
    if (!snapshot.exists() || snapshot.readers > 0) continue;
    if (victim == nullptr || value(snapshot) < value(*victim)) victim = &snapshot;
  }
  if (victim == nullptr || (victim->point.likely && !evicts_likely)) return kNoSlot;
  victim->page = kNoPage;
  --count_;
  return static_cast<int32_t>(victim - by_slot_.data());
}

void Snapshots::keep(int32_t slot, int32_t page, const BranchPoint& point) {
  by_slot_[slot] = {.page = page, .point = point, .last_use = ++clock_};
  ++count_;
}

void Snapshots::touch(Snapshot& snapshot) {
  snapshot.point.likely = true;
  snapshot.last_use = ++clock_;
}

void Snapshots::stop_reading(int32_t slot) {
  Snapshot& snapshot = by_slot_[slot];
  if (--snapshot.readers == 0 && !snapshot.exists()) free_.release(slot);
}

void Snapshots::evict_page(int32_t page) {
  for (int32_t slot = 0; count_ > 0 && slot < std::ssize(by_slot_); ++slot) {
    Snapshot& snapshot = by_slot_[slot];
    if (snapshot.page != page) continue;
    snapshot.page = kNoPage;
    --count_;
    if (snapshot.readers == 0) free_.release(slot);
  }
}

}  // namespace sluice
