#include "cache/snapshots.h"

#include <utility>

namespace sluice {

int32_t Snapshots::take(bool displaces_likely) {
  if (free_.available() > 0) return free_.take();
  const auto value = [](const Snapshot& of) { return std::pair(of.fork.likely, of.last_use); };
  Snapshot* victim = nullptr;
  for (Snapshot& snapshot : by_slot_) {
    if (!snapshot.exists() || snapshot.readers > 0) continue;
    if (victim == nullptr || value(snapshot) < value(*victim)) victim = &snapshot;
  }
  if (victim == nullptr || (victim->fork.likely && !displaces_likely)) return kNoSlot;
  victim->page = kNoPage;
  --count_;
  return static_cast<int32_t>(victim - by_slot_.data());
}

void Snapshots::keep(int32_t slot, int32_t page, const Fork& fork) {
  by_slot_[slot] = {.page = page, .fork = fork, .last_use = ++clock_};
  ++count_;
}

void Snapshots::favour(Snapshot& snapshot) {
  snapshot.fork.likely = true;
  snapshot.last_use = ++clock_;
}

void Snapshots::stop_reading(int32_t slot) {
  Snapshot& snapshot = by_slot_[slot];
  if (--snapshot.readers == 0 && !snapshot.exists()) free_.give_back(slot);
}

void Snapshots::drop_those_of(int32_t page) {
  for (int32_t slot = 0; count_ > 0 && slot < std::ssize(by_slot_); ++slot) {
    Snapshot& snapshot = by_slot_[slot];
    if (snapshot.page != page) continue;
    snapshot.page = kNoPage;
    --count_;
    if (snapshot.readers == 0) free_.give_back(slot);
  }
}

}  // namespace sluice
