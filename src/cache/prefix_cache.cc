#include "cache/prefix_cache.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "base/numbers.h"

namespace sluice {
namespace {

// The index of the page that has the last token of a prefix.
int last_page_index(int length) { return (length - 1) / kPageTokens; }

int32_t page_before(std::span<const int32_t> pages, int index) {
  return index == 0 ? kNoPage : pages[index - 1];
}

}  // namespace

PrefixCache::PrefixCache(const Limits& limits)
    : limits_(limits),
      takes_snapshots_(limits.caches_prefixes && limits.has_state),
      pages_(limits.kv_pages, limits.cache_lookahead),
      snapshots_(limits.state_slots) {
  path_.reserve(ceil_div(limits.max_model_len, kPageTokens));
}

SaltedTokens PrefixCache::deciding(SaltedTokens key, int length) const {
  return key.first(length + limits_.cache_lookahead);
}

int PrefixCache::cacheable(const CachedTokens& sequence) const {
  return std::min(sequence.computed, sequence.length() - limits_.cache_lookahead);
}

// `pages` hold `key`, but for the last page, which may be missing.
bool PrefixCache::lies_on(const Snapshot& snapshot, std::span<const int32_t> pages,
                          SaltedTokens key) const {
  if (!snapshot.exists() || snapshot.fork.length > std::ssize(key.tokens)) return false;
  const int index = last_page_index(snapshot.fork.length);
  return index <= std::ssize(pages) && pages_.parent(snapshot.page) == page_before(pages, index) &&
         index * kPageTokens + pages_.common_length(snapshot.page, key.from_page(index)) >=
             snapshot.fork.length;
}

PrefixCache::Match PrefixCache::find(SaltedTokens key, int most) {
  path_.clear();
  PageTree::Child last = pages_.closest_child(kNoPage, key);
  while (last.common == kPageTokens) {
    path_.push_back(last.page);
    last = pages_.closest_child(last.page, key.from_page(path_.size()));
  }
  Match match = {.matched = static_cast<int>(path_.size()) * kPageTokens + last.common};
  const int usable = std::min(match.matched, most);
  if (usable == 0) return match;
  if (!limits_.has_state) {
    const int index = last_page_index(usable);
    return {match.matched, usable, index < std::ssize(path_) ? path_[index] : last.page};
  }
  for (int32_t slot = 0; slot < limits_.state_slots; ++slot) {
    const Snapshot& snapshot = snapshots_.by_slot()[slot];
    if (snapshot.fork.length > match.resumable && lies_on(snapshot, path_, deciding(key, usable)))
      match = {match.matched, snapshot.fork.length, snapshot.page, slot};
  }
  return match;
}

bool PrefixCache::seat(CachedTokens& sequence, const Match& match, std::vector<PageCopy>& copies) {
  const std::span<const int32_t> shared = std::span(path_).first(match.resumable / kPageTokens);
  const int pages = ceil_div(sequence.length(), kPageTokens);
  const auto held_already =
      std::ranges::count_if(shared, [&](int32_t page) { return !pages_.is_idle(page); });
  if (pages - held_already > pages_.available()) return false;

  // If the snapshot's slot is the only one to be had, the sequence takes it over.
  if (match.slot != kNoSlot) snapshots_.favour(snapshots_.by_slot()[match.slot]);
  sequence.read_slot = sequence.slot = snapshots_.take(/*displaces_likely=*/true);
  if (sequence.slot == kNoSlot) return false;
  if (match.slot != kNoSlot && match.slot != sequence.slot) {
    snapshots_.start_reading(sequence.read_slot = match.slot);
    ++snapshots_.by_slot()[match.slot].hits;
  }

  for (const int32_t page : shared) {
    pages_.hold(page);
    sequence.pages.push_back(page);
  }
  while (std::ssize(sequence.pages) < pages) sequence.pages.push_back(take_page());
  // The source may just have been taken as well, but copies are made before any page is written.
  if (match.resumable % kPageTokens != 0 && sequence.pages[shared.size()] != match.page)
    copies.push_back({.from = match.page, .to = sequence.pages[shared.size()]});
  sequence.computed = match.resumable;
  return true;
}

void PrefixCache::review_skipped(const CachedTokens& sequence, std::span<const Fork> forks) {
  if (sequence.computed == 0) return;
  const SaltedTokens skipped = deciding(sequence.key(), sequence.computed - 1);
  for (Snapshot& snapshot : snapshots_.by_slot()) {
    if (!lies_on(snapshot, sequence.pages, skipped)) continue;
    const bool is_at_a_fork = std::ranges::any_of(forks, [&](const Fork& fork) {
      return fork.likely && std::abs(fork.length - snapshot.fork.length) <= kForkSpacing;
    });
    if (is_at_a_fork) {
      snapshots_.favour(snapshot);
    } else if (snapshot.hits < 2) {
      snapshot.fork.likely = false;
    }
  }
}

int32_t PrefixCache::take_page() {
  const int32_t page = pages_.take();
  snapshots_.drop_those_of(page);
  return page;
}

bool PrefixCache::add_page(CachedTokens& sequence) {
  if (pages_.available() == 0) return false;
  sequence.pages.push_back(take_page());
  return true;
}

void PrefixCache::advance(CachedTokens& sequence, int rows) {
  stop_reading(sequence);
  const int first = sequence.computed / kPageTokens;
  sequence.computed += rows;
  if (!limits_.caches_prefixes) return;
  const bool begins_a_page = pages_.length(sequence.pages[first]) == 0;
  for (int index = first; index * kPageTokens < cacheable(sequence); ++index)
    record_page(sequence, index);
  if (begins_a_page || sequence.computed / kPageTokens > first) adopt_snapshots(sequence);
}

// A page that turns out to be full of the same tokens as another gives way to that one.
void PrefixCache::record_page(CachedTokens& sequence, int index) {
  int32_t& page = sequence.pages[index];
  const int32_t parent = page_before(sequence.pages, index);
  const int length = std::min(kPageTokens, cacheable(sequence) - index * kPageTokens);
  const SaltedTokens key = deciding(sequence.key().from_page(index), length);
  const PageTree::Child twin =
      length == kPageTokens ? pages_.closest_child(parent, key) : PageTree::Child();
  if (twin.common < kPageTokens) return pages_.fill(page, parent, key);

  for (Snapshot& snapshot : snapshots_.by_slot()) {
    if (snapshot.page == page) snapshot.page = twin.page;
  }
  pages_.hold(twin.page);
  pages_.forget(page);
  pages_.release(std::exchange(page, twin.page));
}

// A snapshot goes when its page does. Of sibling pages that begin alike, it belongs with the one in
// use, and not with one that a finished request left behind.
void PrefixCache::adopt_snapshots(const CachedTokens& sequence) {
  const SaltedTokens computed = deciding(sequence.key(), cacheable(sequence));
  for (Snapshot& snapshot : snapshots_.by_slot()) {
    if (!lies_on(snapshot, sequence.pages, computed)) continue;
    const int index = last_page_index(snapshot.fork.length);
    const int32_t page = sequence.pages[index];
    if (index * kPageTokens + pages_.length(page) >= snapshot.fork.length) snapshot.page = page;
  }
}

Snapshot* PrefixCache::snapshot_at(int32_t page, int length) {
  const auto found = std::ranges::find_if(snapshots_.by_slot(), [&](const Snapshot& snapshot) {
    return snapshot.page == page && snapshot.fork.length == length;
  });
  return found != snapshots_.by_slot().end() ? &*found : nullptr;
}

int32_t PrefixCache::slot_for(const Fork& fork) {
  return takes_snapshots_ ? snapshots_.take(fork.likely) : kNoSlot;
}

void PrefixCache::keep_snapshot(const CachedTokens& sequence, const Fork& fork, int32_t slot) {
  const int32_t page = sequence.pages[last_page_index(fork.length)];
  Snapshot* const twin = snapshot_at(page, fork.length);
  if (twin == nullptr) return snapshots_.keep(slot, page, fork);
  if (fork.likely) snapshots_.favour(*twin);
  snapshots_.give_back(slot);
}

void PrefixCache::roll_back(CachedTokens& sequence, int32_t slot) {
  snapshots_.give_back(sequence.slot);
  sequence.slot = sequence.read_slot = slot;
}

void PrefixCache::snapshot_now(CachedTokens& sequence, bool likely) {
  const Fork fork = {sequence.computed, likely};
  const int32_t page = sequence.pages[last_page_index(fork.length)];
  if (snapshot_at(page, fork.length) != nullptr) return;
  const int32_t next_slot = slot_for(fork);
  if (next_slot == kNoSlot) return;
  snapshots_.keep(std::exchange(sequence.slot, next_slot), page, fork);
  snapshots_.start_reading(sequence.read_slot);
}

void PrefixCache::stop_reading(CachedTokens& sequence) {
  if (sequence.read_slot != sequence.slot)
    snapshots_.stop_reading(std::exchange(sequence.read_slot, sequence.slot));
}

void PrefixCache::unseat(CachedTokens& sequence) {
  sequence.keep_drafts(0);
  adopt_snapshots(sequence);
  const bool keeps_state = takes_snapshots_ && sequence.computed > 0 &&
                           cacheable(sequence) == sequence.computed &&
                           sequence.read_slot == sequence.slot &&
                           pages_.length(sequence.pages[last_page_index(sequence.computed)]) > 0;
  stop_reading(sequence);
  if (keeps_state) {
    keep_snapshot(sequence, {sequence.computed, /*likely=*/true}, sequence.slot);
  } else {
    snapshots_.give_back(sequence.slot);
  }
  release_pages(sequence);
}

// Of the pages that the step wrote to, only the first can be in the tree already.
void PrefixCache::discard(CachedTokens& sequence) {
  const int32_t spoiled = sequence.pages[sequence.computed / kPageTokens];
  snapshots_.drop_those_of(spoiled);
  pages_.forget(spoiled);
  stop_reading(sequence);
  snapshots_.give_back(sequence.slot);
  release_pages(sequence);
}

void PrefixCache::release_pages(CachedTokens& sequence) {
  for (; !sequence.pages.empty(); sequence.pages.pop_back()) pages_.release(sequence.pages.back());
  sequence.slot = sequence.read_slot = kNoSlot;
  sequence.computed = 0;
}

CacheUse PrefixCache::use() const {
  return {.used_pages = limits_.kv_pages - pages_.available(),
          .cached_pages = pages_.idle(),
          .used_slots = limits_.state_slots - snapshots_.free_slots() - snapshots_.count(),
          .cached_slots = snapshots_.count()};
}

}  // namespace sluice
