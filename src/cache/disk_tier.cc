#include "cache/disk_tier.h"

#include <algorithm>
#include <cstdlib>
#include <iomanip>
#include <sstream>
#include <utility>

#include "base/text.h"

namespace sluice {
namespace {

// Fewer tokens than this, beyond what is there already, are computed rather than copied.
constexpr int kMinDiskTokens = 256;
constexpr int kMaxRestores = 3;  // for one sequence
constexpr size_t kMaxWaitingSaves = 64;
// What is saved at a time.
constexpr int64_t kBytesAlone = 64 << 20;
constexpr int64_t kBytesBesideSteps = 8 << 20;

// Half of its bits are plenty.
std::string hex_name(const Digest& digest) {
  std::ostringstream name;
  for (const uint32_t word : std::span(digest).first(4))
    name << std::hex << std::setw(8) << std::setfill('0') << word;
  return name.str();
}

SequenceCache copy_of_prefix(const SequenceCache& sequence, int length) {
  SequenceCache copy;
  copy.tokens.assign(sequence.tokens.begin(),
                     sequence.tokens.begin() + std::min(length + 1, sequence.length()));
  copy.cache_salt = sequence.cache_salt;
  return copy;
}

}  // namespace

DiskTier::DiskTier(const Shared& shared, int group, const Limits& limits, PrefixCache& cache)
    : shared_(shared),
      group_(group),
      limits_(limits),
      cache_(cache),
      page_bytes_(
          std::max<size_t>(1, shared.memory.entry_bytes(CacheKind::kPage))),  // no entry is empty
      slot_bytes_(shared.memory.entry_bytes(CacheKind::kStateSlot)) {}

std::vector<Digest> DiskTier::hash_chain(CacheKey key, int length) const {
  const int size = limits_.page_tokens;
  std::vector chain = {sha256(shared_.identity, std::as_bytes(std::span(&key.salt, 1)))};
  for (int first = 0; first + size <= length; first += size) {
    chain.push_back(sha256(
        chain.back(), std::as_bytes(key.tokens.subspan(first, size + limits_.cache_lookahead))));
  }
  return chain;
}

// It shows which page it follows and by how many tokens, so that it can be found without them.
std::string DiskTier::snapshot_name(const Digest& parent, CacheKey key, int length) const {
  const int extra = length % limits_.page_tokens;
  const auto tokens = key.tokens.subspan(length - extra, extra + limits_.cache_lookahead);
  return concat(hex_name(parent), '-', extra, '-', hex_name(sha256(parent, std::as_bytes(tokens))));
}

DiskTier::Prefix DiskTier::prefix_of(CacheKey key, std::span<const Digest> chain,
                                     int length) const {
  const int pages = length / limits_.page_tokens;
  Prefix prefix = {limits_.has_state ? length : pages * limits_.page_tokens, {}};
  std::ranges::transform(chain.subspan(1, pages), std::back_inserter(prefix.names), hex_name);
  if (limits_.has_state && length > 0)
    prefix.names.push_back(snapshot_name(chain[pages], key, length));
  return prefix;
}

DiskTier::Prefix DiskTier::longest_stored(CacheKey key, int limit) const {
  const std::vector<Digest> chain = hash_chain(key, limit);
  int length = 0;
  for (int pages = 0; pages < std::ssize(chain); ++pages) {
    const std::string page = hex_name(chain[pages]);
    if (pages > 0 && !shared_.store.contains(page)) break;
    const int start = pages * limits_.page_tokens;
    if (!limits_.has_state) length = start;
    for (const std::string& name : shared_.store.names_starting(page + '-')) {
      const int end = start + static_cast<int>(std::strtoul(&name[page.size() + 1], nullptr, 10) %
                                               limits_.page_tokens);
      if (end > length && end <= limit && name == snapshot_name(chain[pages], key, end))
        length = end;
    }
  }
  return prefix_of(key, chain, length);
}

size_t DiskTier::entry_bytes(int length, size_t entry) const {
  if (std::cmp_less(entry, length / limits_.page_tokens)) return page_bytes_;
  return slot_bytes_ + (length % limits_.page_tokens > 0 ? page_bytes_ : 0);
}

bool DiskTier::is_fetching(SequenceCache& sequence, int limit, const PrefixCache::Match& match) {
  if (limit < match.resumable + kMinDiskTokens || sequence.restores > kMaxRestores) return false;
  Prefix prefix = longest_stored(sequence.key(), limit);
  if (prefix.length < match.resumable + kMinDiskTokens) {
    sequence.restores = kMaxRestores + 1;  // so that a long wait does not hash it at every step
    return false;
  }
  if (restore_) return true;

  // The pages that memory still has are shared, and the rest are read.
  const int kept = std::min(match.matched, prefix.length) / limits_.page_tokens;
  SequenceCache holder = copy_of_prefix(sequence, prefix.length);
  std::vector<PageCopy> no_copies;
  if (!cache_.allocate(holder, {.resumable = kept * limits_.page_tokens}, no_copies)) return false;
  ++sequence.restores;
  shared_.store.touch(prefix.names);
  restore_ = {std::move(prefix), std::move(holder), static_cast<size_t>(kept)};
  return true;
}

std::future<DiskTier::Entries> DiskTier::read_ahead(const Prefix& prefix, size_t first) const {
  std::vector<std::pair<std::string, size_t>> wanted;
  for (size_t entry = first, bytes = 0; entry < prefix.names.size() && bytes < kDiskReadBytes;
       ++entry)
    bytes += wanted.emplace_back(prefix.names[entry], entry_bytes(prefix.length, entry)).second;
  return std::async(std::launch::async, [&store = shared_.store, wanted] {
    Entries entries;
    for (const auto& [name, bytes] : wanted) {
      DiskStore::Contents contents(bytes);
      if (!store.read(name, contents.bytes())) break;
      entries.push_back(std::move(contents));
    }
    return entries;
  });
}

void DiskTier::restore_some(Restore& restore, bool waits) {
  auto& [prefix, holder, next, reading] = restore;
  if (reading.valid()) {
    if (reading.wait_for(std::chrono::milliseconds(waits ? 5 : 0)) != std::future_status::ready)
      return;
    const Entries entries = reading.get();
    if (entries.empty()) {
      // What follows may be damaged too, and is written anew once it has been computed.
      shared_.store.remove(std::span(prefix.names).subspan(next));
      cache_.discard(holder);
      return restore_.reset();
    }
    for (const DiskStore::Contents& contents : entries) {
      std::span<const std::byte> bytes = contents.bytes();
      if (std::cmp_equal(next, prefix.length / limits_.page_tokens)) {
        shared_.memory.write(group_, CacheKind::kStateSlot, holder.slot, bytes.first(slot_bytes_));
        bytes = bytes.subspan(slot_bytes_);
      }
      if (!bytes.empty()) shared_.memory.write(group_, CacheKind::kPage, holder.pages[next], bytes);
      ++next;
    }
  }
  if (next < prefix.names.size()) {
    reading = read_ahead(prefix, next);
    return;
  }
  restored_tokens_ += prefix.length;
  cache_.advance(holder, prefix.length - holder.computed);
  cache_.free(holder);
  restore_.reset();
}

void DiskTier::save_later(const SequenceCache& sequence, int length) {
  if (length >= kMinDiskTokens && saves_.size() < kMaxWaitingSaves)
    saves_.push_back({copy_of_prefix(sequence, length), length});
}

bool DiskTier::begin_save(Save& save) {
  const CacheKey key = save.source.key();
  const int length = cache_.find(key, save.length).resumable;
  Prefix stored = longest_stored(key, length);
  shared_.store.touch(std::move(stored.names));
  // A prefix that nearly fills the folder would evict its own start.
  const size_t bytes = length / limits_.page_tokens * page_bytes_ + page_bytes_ + slot_bytes_;
  if (length < stored.length + kMinDiskTokens ||
      std::cmp_greater(bytes, shared_.store.capacity() / 8 * 7))
    return false;
  save.prefix = prefix_of(key, hash_chain(key, length), length);
  shared_.store.touch(save.prefix.names);
  return true;
}

// It holds nothing in the cache, and so gives up if that has evicted the prefix meanwhile.
bool DiskTier::save_some(Save& save, int64_t budget, bool waits) {
  if (save.prefix.names.empty() && !begin_save(save)) return true;
  const auto& [length, names] = save.prefix;
  const PrefixCache::Match match = cache_.find(save.source.key(), length);
  if (match.resumable < length) return true;
  for (; save.next < names.size(); ++save.next) {
    if (shared_.store.contains(names[save.next])) continue;
    if (budget <= 0 || !shared_.store.has_room(waits)) return false;
    DiskStore::Contents contents(entry_bytes(length, save.next));
    std::span<std::byte> bytes = contents.bytes();
    budget -= std::ssize(bytes);
    const bool is_snapshot = std::cmp_equal(save.next, length / limits_.page_tokens);
    if (is_snapshot) {
      shared_.memory.read(group_, CacheKind::kStateSlot, match.slot, bytes.first(slot_bytes_));
      bytes = bytes.subspan(slot_bytes_);
    }
    if (!bytes.empty())
      shared_.memory.read(group_, CacheKind::kPage,
                          is_snapshot ? match.page : cache_.matched_pages()[save.next], bytes);
    shared_.store.write(names[save.next], std::move(contents));
  }
  shared_.store.touch(names);
  return true;
}

bool DiskTier::work(bool is_beside_steps) {
  if (!restore_ && saves_.empty()) return false;
  if (restore_) restore_some(*restore_, !is_beside_steps);
  const bool is_alone = !is_beside_steps && !restore_;
  if (!saves_.empty() &&
      save_some(saves_.front(), is_alone ? kBytesAlone : kBytesBesideSteps, is_alone))
    saves_.pop_front();
  return true;
}

void DiskTier::drop() {
  restore_.reset();
  saves_.clear();
}

}  // namespace sluice
