#pragma once

#include <deque>
#include <future>
#include <optional>
#include <string>
#include <vector>

#include "base/sha256.h"
#include "cache/disk_store.h"
#include "cache/prefix_cache.h"

namespace sluice {

// The contents of each group's pages and state slots, between steps.
class CacheMemory {
 public:
  virtual ~CacheMemory() = default;
  virtual size_t entry_bytes(CacheKind kind) = 0;
  virtual void read(int group, CacheKind kind, int32_t index, std::span<std::byte> to) = 0;
  virtual void write(int group, CacheKind kind, int32_t index, std::span<const std::byte> from) = 0;
};

// Copies prefixes between one group's prefix cache and the disk, a little after each step. A prefix
// is an entry for each full page and, with recurrent state, one for the snapshot and the last
// page's part. Their names are a hash chain over the tokens, which starts from `identity` and the
// salt.
class DiskTier {
 public:
  struct Shared {
    DiskStore& store;
    CacheMemory& memory;
    Digest identity;  // of all that decides the bits
  };

  DiskTier(const Shared& shared, int group, const Limits& limits, PrefixCache& cache);

  // Whether a waiting sequence should wait on, since the disk has more of its first `limit` tokens.
  // `match` must come from the latest `find`.
  bool is_fetching(SequenceCache& sequence, int limit, const PrefixCache::Match& match);
  // Saves what the cache then has of the first `length` tokens.
  void save_later(const SequenceCache& sequence, int length);
  // Returns whether there was anything to do. Beside steps, it copies less and never waits.
  bool work(bool is_beside_steps);
  // For when the cache's contents are lost.
  void drop();

  int64_t restored_tokens() const { return restored_tokens_; }

 private:
  struct Prefix {
    int length = 0;
    std::vector<std::string> names;  // its full pages, and then any snapshot
  };
  using Entries = std::vector<DiskStore::Contents>;
  struct Restore {
    Prefix prefix;
    SequenceCache holder;  // of the pages and the slot, until they join the cache
    size_t next = 0;
    std::future<Entries> reading = {};  // from `next` on
  };
  struct Save {
    SequenceCache source;  // only its tokens and salt
    int length = 0;
    Prefix prefix = {};  // set when it starts
    size_t next = 0;
  };

  // The digest before each full page of the first `length` tokens, and after the last.
  std::vector<Digest> hash_chain(CacheKey key, int length) const;
  std::string snapshot_name(const Digest& parent, CacheKey key, int length) const;
  Prefix prefix_of(CacheKey key, std::span<const Digest> chain, int length) const;
  Prefix longest_stored(CacheKey key, int limit) const;
  size_t entry_bytes(int length, size_t entry) const;
  // On another thread. It stops before a damaged entry, and so may give none.
  std::future<Entries> read_ahead(const Prefix& prefix, size_t first) const;
  void restore_some(Restore& restore, bool waits);
  // False if it is not worth saving.
  bool begin_save(Save& save);
  // Returns whether it has ended.
  bool save_some(Save& save, int64_t budget, bool waits);

  Shared shared_;
  int group_;
  Limits limits_;
  PrefixCache& cache_;
  size_t page_bytes_;
  size_t slot_bytes_;
  std::optional<Restore> restore_;
  std::deque<Save> saves_;
  int64_t restored_tokens_ = 0;
};

}  // namespace sluice
