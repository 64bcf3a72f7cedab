#pragma once

#include <span>
#include <vector>

#include "cache/page_tree.h"
#include "cache/snapshots.h"
#include "plan/plan.h"

namespace sluice {

// Forks closer than this share a snapshot, since computing the gap is cheaper than keeping another.
inline constexpr int kForkSpacing = 8;

// A sequence's tokens, and the pages and state that hold those computed so far.
struct CachedTokens {
  int length() const { return static_cast<int>(tokens.size()) - drafted; }
  bool is_seated() const { return slot != kNoSlot; }
  SaltedTokens key() const { return {tokens, cache_salt}; }
  void keep_drafts(int count) {
    tokens.resize(length() + count);
    drafted = count;
  }

  std::vector<Token> tokens;
  uint64_t cache_salt = 0;
  int drafted = 0;  // the last of `tokens`, which are only guesses
  int computed = 0;
  std::vector<int32_t> pages;
  int32_t slot = kNoSlot;       // its own, which each of its steps writes
  int32_t read_slot = kNoSlot;  // that one, or a snapshot that it goes on from
};

struct CacheUse {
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

  struct Match {
    int matched = 0;         // tokens that have keys and values here
    int resumable = 0;       // tokens that need not be computed
    int32_t page = kNoPage;  // has the last of those
    int32_t slot = kNoSlot;  // has the state after them
  };
  // No more than `most` tokens are resumable.
  Match find(SaltedTokens key, int most);

  // Gives the sequence a slot and pages for all its tokens, or returns false and changes nothing
  // for it. `match` must come from the latest `find`. It may add a copy for the next step to make.
  bool seat(CachedTokens& sequence, const Match& match, std::vector<PageCopy>& copies);
  // Of the snapshots that a sequence just seated has skipped, keeps those at its likely forks. The
  // others were for earlier turns of its conversation, unless several requests have used them.
  void review_skipped(const CachedTokens& sequence, std::span<const Fork> forks);
  bool add_page(CachedTokens& sequence);

  // Call after a step has computed `rows` more of the sequence's tokens, and found them finite.
  void advance(CachedTokens& sequence, int rows);
  // A slot for a step to write a snapshot to, or kNoSlot. It must be kept or given back.
  int32_t slot_for(const Fork& fork);
  void keep_snapshot(const CachedTokens& sequence, const Fork& fork, int32_t slot);
  void give_back(int32_t slot) { snapshots_.give_back(slot); }
  // The same for the state before a draft. After `advance`, the sequence can go back to it.
  int32_t slot_for_draft() { return snapshots_.take(/*displaces_likely=*/true); }
  void roll_back(CachedTokens& sequence, int32_t slot);
  // Keeps the sequence's present state, with no copy: its next step writes to another slot.
  void snapshot_now(CachedTokens& sequence, bool likely);

  // What it computed stays cached, and its state becomes a snapshot.
  void unseat(CachedTokens& sequence);
  // For a sequence whose last step was not finite.
  void discard(CachedTokens& sequence);

  CacheUse use() const;

 private:
  // The tokens that decide what the first `length` positions hold.
  SaltedTokens deciding(SaltedTokens key, int length) const;
  // The computed positions for which all of those are known.
  int cacheable(const CachedTokens& sequence) const;
  bool lies_on(const Snapshot& snapshot, std::span<const int32_t> pages, SaltedTokens key) const;
  Snapshot* snapshot_at(int32_t page, int length);
  int32_t take_page();
  void record_page(CachedTokens& sequence, int index);
  void adopt_snapshots(const CachedTokens& sequence);
  void stop_reading(CachedTokens& sequence);
  void release_pages(CachedTokens& sequence);

  Limits limits_;
  bool takes_snapshots_;
  PageTree pages_;
  Snapshots snapshots_;
  std::vector<int32_t> path_;  // the full pages that the latest `find` matched
};

}  // namespace sluice
