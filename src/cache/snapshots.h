#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cache/index_pool.h"
#include "cache/page_tree.h"

namespace sluice {

inline constexpr int32_t kNoSlot = -1;

// A place where a later request may leave this one's tokens.
struct BranchPoint {
  int length = 0;       // of the prefix
  bool likely = false;  // an unlikely branch point's snapshot never displaces a likely one's
};

// A slot that holds the recurrent and convolution state after a cached prefix.
struct Snapshot {
  bool exists() const { return page != kNoPage; }

  int32_t page = kNoPage;  // has the prefix's last token
  BranchPoint point;
  int hits = 0;
  int readers = 0;  // sequences that will read the slot in their next step
  int64_t last_use = 0;
};

// The state slots. Those that no sequence needs for itself hold snapshots. There are few enough,
// at megabytes each, that every search simply looks at them all.
class Snapshots {
 public:
  explicit Snapshots(int slots) : by_slot_(slots), free_(slots) {}

  std::span<Snapshot> by_slot() { return by_slot_; }
  std::span<const Snapshot> by_slot() const { return by_slot_; }
  int free_slots() const { return free_.available(); }
  int count() const { return count_; }

  // A free slot, or else that of the least valuable snapshot, or else kNoSlot.
  int32_t take(bool evicts_likely);
  void release(int32_t slot) { free_.release(slot); }
  // Turns a slot that was taken into a snapshot.
  void keep(int32_t slot, int32_t page, const BranchPoint& point);
  // Makes a snapshot the last to be displaced.
  void touch(Snapshot& snapshot);

  void start_reading(int32_t slot) { ++by_slot_[slot].readers; }
  void stop_reading(int32_t slot);
  void evict_page(int32_t page);

 private:
  std::vector<Snapshot> by_slot_;
  IndexPool free_;
  int count_ = 0;
  int64_t clock_ = 0;
};

}  // namespace sluice
