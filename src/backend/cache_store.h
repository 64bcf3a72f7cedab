#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "spec/step.h"

namespace sluice {

// The memory of the KV pages and state slots. Each layer has a pool in a layout of its own, and a
// page or a slot is the entry with its number in every pool of its kind.
class CacheStore {
 public:
  virtual ~CacheStore() = default;

  // While loading. Returns device memory for `entries` of `bytes` each.
  std::byte* add_pool(CacheKind kind, size_t entries, size_t bytes) {
    return pools_.emplace_back(Pool{kind, bytes, allocate(entries * bytes)}).memory.get();
  }

  // Of one page or slot, over all layers.
  size_t entry_bytes(CacheKind kind) const {
    return for_each_pool(kind, [](const Pool&, size_t) {});
  }

  // Between steps. The first may be queued, and the others wait.
  void copy(CacheKind kind, size_t from, size_t to) {
    for_each_pool(kind, [&](const Pool& pool, size_t) {
      copy_bytes(pool.at(to), pool.at(from), pool.bytes, Direction::kOnDevice);
    });
  }
  void copy_to_host(CacheKind kind, size_t from, std::span<std::byte> to) {
    for_each_pool(kind, [&](const Pool& pool, size_t offset) {
      copy_bytes(&to[offset], pool.at(from), pool.bytes, Direction::kToHost);
    });
  }
  void copy_from_host(CacheKind kind, std::span<const std::byte> from, size_t to) {
    for_each_pool(kind, [&](const Pool& pool, size_t offset) {
      copy_bytes(pool.at(to), &from[offset], pool.bytes, Direction::kFromHost);
    });
  }

 protected:
  enum class Direction { kOnDevice, kToHost, kFromHost };

  virtual std::shared_ptr<std::byte> allocate(size_t bytes) = 0;
  virtual void copy_bytes(std::byte* to, const std::byte* from, size_t bytes,
                          Direction direction) = 0;

 private:
  struct Pool {
    std::byte* at(size_t entry) const { return memory.get() + entry * bytes; }

    CacheKind kind;
    size_t bytes;
    std::shared_ptr<std::byte> memory;
  };

  // Gives each its offset in an entry on the host, and returns the end.
  template <typename Visit>
  size_t for_each_pool(CacheKind kind, Visit visit) const {
    size_t offset = 0;
    for (const Pool& pool : pools_) {
      if (pool.kind == kind) visit(pool, std::exchange(offset, offset + pool.bytes));
    }
    return offset;
  }

  std::vector<Pool> pools_;
};

}  // namespace sluice
