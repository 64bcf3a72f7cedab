#include "cache/prefix_cache.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "base/numbers.h"

namespace sluice {
namespace {

int32_t page_before(std::span<const int32_t> pages, int index) {
  return index == 0 ? kNoPage : pages[index - 1];
}

}  // namespace

PrefixCache::PrefixCache(const Limits& limits)
    : limits_(limits),
      takes_snapshots_(limits.caches_prefixes && limits.has_state),
      pages_(limits.kv_pages, limits.page_tokens, limits.cache_lookahead),
      snapshots_(limits.state_slots) {
  path_.reserve(ceil_div(limits.max_model_len, limits_.page_tokens));
}

CacheKey PrefixCache::key_of(CacheKey key, int length) const {
  return key.first(length + limits_.cache_lookahead);
}

int PrefixCache::cacheable(const SequenceCache& sequence) const {
  return std::min(sequence.computed, sequence.length() - limits_.cache_lookahead);
}

// `pages` hold `key`, but for the last page, which may be missing.
bool PrefixCache::is_on_path(const Snapshot& snapshot, std::span<const int32_t> pages,
                             CacheKey key) const {
  if (!snapshot.exists() || snapshot.point.length > std::ssize(key.tokens)) return false;
  const int index = last_page_index(snapshot.point.length);
  return index <= std::ssize(pages) && pages_.parent(snapshot.page) == page_before(pages, index) &&
         index * limits_.page_tokens +
                 pages_.common_length(snapshot.page,
                                      key.from(size_t{1} * index * limits_.page_tokens)) >=
             snapshot.point.length;
}

PrefixCache::Match PrefixCache::find(CacheKey key, int limit) {
  path_.clear();
  PageTree::Child last = pages_.closest_child(kNoPage, key);
  while (last.common == limits_.page_tokens) {
    path_.push_back(last.page);
    last = pages_.closest_child(last.page, key.from(path_.size() * limits_.page_tokens));
  }
  Match match = {.matched = static_cast<int>(path_.size()) * limits_.page_tokens + last.common};
  const int usable = std::min(match.matched, limit);
  if (usable == 0) return match;
  if (!limits_.has_state) {
    const int index = last_page_index(usable);
    return {match.matched, usable, index < std::ssize(path_) ? path_[index] : last.page};
  }
  for (int32_t slot = 0; slot < limits_.state_slots; ++slot) {
    const Snapshot& snapshot = snapshots_.by_slot()[slot];
    if (snapshot.point.length > match.resumable && is_on_path(snapshot, path_, key_of(key, usable)))
      match = {match.matched, snapshot.point.length, snapshot.page, slot};
  }
  return match;
}

bool PrefixCache::allocate(SequenceCache& sequence, const Match& match,
                           std::vector<PageCopy>& copies) {
  const std::span<const int32_t> shared =
      std::span(path_).first(match.resumable / limits_.page_tokens);
  const int pages = ceil_div(sequence.length(), limits_.page_tokens);
  const auto held_already =
      std::ranges::count_if(shared, [&](int32_t page) { return !pages_.is_idle(page); });
  if (pages - held_already > pages_.available()) return false;

  // If the snapshot's slot is the only one to be had, the sequence takes it over.
  if (match.slot != kNoSlot) snapshots_.touch(snapshots_.by_slot()[match.slot]);
  sequence.read_slot = sequence.slot = snapshots_.take(/*evicts_likely=*/true);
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
  if (match.resumable % limits_.page_tokens != 0 && sequence.pages[shared.size()] != match.page)
    copies.push_back({.from = match.page, .to = sequence.pages[shared.size()]});
  sequence.computed = match.resumable;
  return true;
}

void PrefixCache::review_skipped_snapshots(const SequenceCache& sequence,
                                           std::span<const BranchPoint> branch_points) {
  if (sequence.computed == 0) return;
  const CacheKey skipped = key_of(sequence.key(), sequence.computed - 1);
  for (Snapshot& snapshot : snapshots_.by_slot()) {
    if (!is_on_path(snapshot, sequence.pages, skipped)) continue;
    const bool is_at_a_branch_point =
        std::ranges::any_of(branch_points, [&](const BranchPoint& point) {
          return point.likely &&
                 std::abs(point.length - snapshot.point.length) <= kBranchPointSpacing;
        });
    if (is_at_a_branch_point) {
      snapshots_.touch(snapshot);
    } else if (snapshot.hits < 2) {
      snapshot.point.likely = false;
    }
  }
}

int32_t PrefixCache::take_page() {
  const int32_t page = pages_.take();
  snapshots_.evict_page(page);
  return page;
}

bool PrefixCache::add_page(SequenceCache& sequence) {
  if (pages_.available() == 0) return false;
  sequence.pages.push_back(take_page());
  return true;
}

void PrefixCache::advance(SequenceCache& sequence, int rows) {
  stop_reading(sequence);
  const int first = sequence.computed / limits_.page_tokens;
  sequence.computed += rows;
  if (!limits_.caches_prefixes) return;
  const bool begins_a_page = pages_.length(sequence.pages[first]) == 0;
  for (int index = first; index * limits_.page_tokens < cacheable(sequence); ++index)
    record_page(sequence, index);
  if (begins_a_page || sequence.computed / limits_.page_tokens > first) adopt_snapshots(sequence);
}

// A page that turns out to be full of the same tokens as another gives way to that one.
void PrefixCache::record_page(SequenceCache& sequence, int index) {
  int32_t& page = sequence.pages[index];
  const int32_t parent = page_before(sequence.pages, index);
  const int length =
      std::min(limits_.page_tokens, cacheable(sequence) - index * limits_.page_tokens);
  const CacheKey key = key_of(sequence.key().from(size_t{1} * index * limits_.page_tokens), length);
  const PageTree::Child twin =
      length == limits_.page_tokens ? pages_.closest_child(parent, key) : PageTree::Child();
  if (twin.common < limits_.page_tokens) return pages_.fill(page, parent, key);

  for (Snapshot& snapshot : snapshots_.by_slot()) {
    if (snapshot.page == page) snapshot.page = twin.page;
  }
  pages_.hold(twin.page);
  pages_.evict(page);
  pages_.release(std::exchange(page, twin.page));
}

// A snapshot goes when its page does. Of sibling pages that begin alike, it belongs with the one in
// use, and not with one that a finished request left behind.
void PrefixCache::adopt_snapshots(const SequenceCache& sequence) {
  const CacheKey computed = key_of(sequence.key(), cacheable(sequence));
  for (Snapshot& snapshot : snapshots_.by_slot()) {
    if (!is_on_path(snapshot, sequence.pages, computed)) continue;
    const int index = last_page_index(snapshot.point.length);
    const int32_t page = sequence.pages[index];
    if (index * limits_.page_tokens + pages_.length(page) >= snapshot.point.length)
      snapshot.page = page;
  }
}

Snapshot* PrefixCache::snapshot_at(int32_t page, int length) {
  const auto found = std::ranges::find_if(snapshots_.by_slot(), [&](const Snapshot& snapshot) {
    return snapshot.page == page && snapshot.point.length == length;
  });
  return found != snapshots_.by_slot().end() ? &*found : nullptr;
}

int32_t PrefixCache::slot_for(const BranchPoint& point) {
  return takes_snapshots_ ? snapshots_.take(point.likely) : kNoSlot;
}

void PrefixCache::keep_snapshot(const SequenceCache& sequence, const BranchPoint& point,
                                int32_t slot) {
  const int32_t page = sequence.pages[last_page_index(point.length)];
  Snapshot* const twin = snapshot_at(page, point.length);
  if (twin == nullptr) return snapshots_.keep(slot, page, point);
  if (point.likely) snapshots_.touch(*twin);
  snapshots_.release(slot);
}

void PrefixCache::roll_back(SequenceCache& sequence, int32_t slot) {
  snapshots_.release(sequence.slot);
  sequence.slot = sequence.read_slot = slot;
}

void PrefixCache::snapshot_now(SequenceCache& sequence, bool likely) {
  const BranchPoint point = {sequence.computed, likely};
  const int32_t page = sequence.pages[last_page_index(point.length)];
  if (snapshot_at(page, point.length) != nullptr) return;
  const int32_t next_slot = slot_for(point);
  if (next_slot == kNoSlot) return;
  snapshots_.keep(std::exchange(sequence.slot, next_slot), page, point);
  snapshots_.start_reading(sequence.read_slot);
}

// Whatever may take the old slot runs after the step that reads it.
void PrefixCache::leave_snapshot(SequenceCache& sequence, const BranchPoint& point,
                                 int32_t next_slot) {
  keep_snapshot(sequence, point, sequence.slot);
  sequence.slot = sequence.read_slot = next_slot;
}

void PrefixCache::stop_reading(SequenceCache& sequence) {
  if (sequence.read_slot != sequence.slot)
    snapshots_.stop_reading(std::exchange(sequence.read_slot, sequence.slot));
}

void PrefixCache::free(SequenceCache& sequence) {
  sequence.truncate_drafts(0);
  adopt_snapshots(sequence);
  const bool keeps_state = takes_snapshots_ && sequence.computed > 0 &&
                           cacheable(sequence) == sequence.computed &&
                           sequence.read_slot == sequence.slot &&
                           pages_.length(sequence.pages[last_page_index(sequence.computed)]) > 0;
  stop_reading(sequence);
  if (keeps_state) {
    keep_snapshot(sequence, {sequence.computed, /*likely=*/true}, sequence.slot);
  } else {
    snapshots_.release(sequence.slot);
  }
  release_pages(sequence);
}

// Of the pages that the step wrote to, only the first can be in the tree already.
void PrefixCache::discard(SequenceCache& sequence) {
  const int32_t spoiled = sequence.pages[sequence.computed / limits_.page_tokens];
  snapshots_.evict_page(spoiled);
  pages_.evict(spoiled);
  stop_reading(sequence);
  snapshots_.release(sequence.slot);
  release_pages(sequence);
}

void PrefixCache::release_pages(SequenceCache& sequence) {
  for (; !sequence.pages.empty(); sequence.pages.pop_back()) pages_.release(sequence.pages.back());
  sequence.slot = sequence.read_slot = kNoSlot;
  sequence.computed = 0;
}

CacheUsage PrefixCache::use() const {
  return {.used_pages = limits_.kv_pages - pages_.available(),
          .cached_pages = pages_.idle(),
          .used_slots = limits_.state_slots - snapshots_.free_slots() - snapshots_.count(),
          .cached_slots = snapshots_.count()};
}

}  // namespace sluice
