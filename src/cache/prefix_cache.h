#pragma once

#include <span>
#include <vector>

#include "cache/page_tree.h"
#include "cache/snapshots.h"
#include "plan/plan.h"

namespace sluice {

// Branch points closer than this share a snapshot, since computing the gap is cheaper than keeping
// another.
inline constexpr int kBranchPointSpacing = 8;

// A sequence's tokens, and the pages and state that hold those computed so far.
struct SequenceCache {
  int length() const { return static_cast<int>(tokens.size()) - drafted; }
  bool is_allocated() const { return slot != kNoSlot; }
  CacheKey key() const { return {tokens, cache_salt}; }
  void truncate_drafts(int count) {
    tokens.resize(length() + count);
    drafted = count;
  }
  // For when the cache itself is gone.
  void forget_caches() {
    truncate_drafts(0);
    computed = restores = 0;
    pages.clear();
    slot = read_slot = kNoSlot;
  }

  std::vector<Token> tokens;
  uint64_t cache_salt = 0;
  int drafted = 0;  // the last of `tokens`, which are only guesses
  int computed = 0;
  int restores = 0;  // from the disk, that it has waited for
  std::vector<int32_t> pages;
  int32_t slot = kNoSlot;       // its own, which each of its steps writes
  int32_t read_slot = kNoSlot;  // that one, or a snapshot that it goes on from
};

struct CacheUsage {
  int used_pages = 0;
  int cached_pages = 0;
  int used_slots = 0;
  int cached_slots = 0;
};

// One rank's pages and state slots, and what they remember of earlier sequences. Recurrent state
// cannot be rewound, so with it a sequence can resume only where a snapshot was taken.
// Nothing is allocated.
class PrefixCache {
 public:
  explicit PrefixCache(const Limits& limits);

  // What its pages have left beyond its length.
  int spare_positions(const SequenceCache& sequence) const {
    return static_cast<int>(sequence.pages.size()) * limits_.page_tokens - sequence.length();
  }

  struct Match {
    int matched = 0;         // tokens that have keys and values here
    int resumable = 0;       // tokens that need not be computed
    int32_t page = kNoPage;  // has the last of those
    int32_t slot = kNoSlot;  // has the state after them
  };
  // No more than `limit` tokens are resumable.
  Match find(CacheKey key, int limit);
  // The full pages that the latest `find` matched.
  std::span<const int32_t> matched_pages() const { return path_; }

  // Gives the sequence a slot and pages for all its tokens, or returns false and changes nothing
  // for it. `match` must come from the latest `find`. It may add a copy for the next step to make.
  bool allocate(SequenceCache& sequence, const Match& match, std::vector<PageCopy>& copies);
  // Of the snapshots that a sequence just admitted has skipped, keeps those at its likely branch
  // points. The others were for earlier turns of its conversation, unless several requests have
  // used them.
  void review_skipped_snapshots(const SequenceCache& sequence,
                                std::span<const BranchPoint> branch_points);
  bool add_page(SequenceCache& sequence);

  // Call after a step has computed `rows` more of the sequence's tokens, and found them finite.
  void advance(SequenceCache& sequence, int rows);
  // A slot for a step to write a snapshot to, or kNoSlot. It must be kept or given back.
  int32_t slot_for(const BranchPoint& point);
  void keep_snapshot(const SequenceCache& sequence, const BranchPoint& point, int32_t slot);
  void release(int32_t slot) { snapshots_.release(slot); }
  // The same for the state before a draft. After `advance`, the sequence can go back to it.
  int32_t slot_for_draft() { return snapshots_.take(/*evicts_likely=*/true); }
  void roll_back(SequenceCache& sequence, int32_t slot);
  // Keeps the sequence's present state, with no copy: its next step writes to another slot.
  void snapshot_now(SequenceCache& sequence, bool likely);
  // The same where that step is already scheduled, and writes to a slot from `slot_for`.
  void leave_snapshot(SequenceCache& sequence, const BranchPoint& point, int32_t next_slot);

  // What it computed stays cached, and its state becomes a snapshot.
  void free(SequenceCache& sequence);
  // For a sequence whose last step was not finite.
  void discard(SequenceCache& sequence);

  CacheUsage use() const;

 private:
  // The tokens that decide what the first `length` positions hold.
  CacheKey key_of(CacheKey key, int length) const;
  // The computed positions for which all of those are known.
  int cacheable(const SequenceCache& sequence) const;
  bool is_on_path(const Snapshot& snapshot, std::span<const int32_t> pages, CacheKey key) const;
  Snapshot* snapshot_at(int32_t page, int length);
  int32_t take_page();
  void record_page(SequenceCache& sequence, int index);
  void adopt_snapshots(const SequenceCache& sequence);
  void stop_reading(SequenceCache& sequence);
  void release_pages(SequenceCache& sequence);

  // The index of the page that has the last token of a prefix.
  int last_page_index(int length) const { return (length - 1) / limits_.page_tokens; }

  Limits limits_;
  bool takes_snapshots_;
  PageTree pages_;
  Snapshots snapshots_;
  std::vector<int32_t> path_;
};

}  // namespace sluice
