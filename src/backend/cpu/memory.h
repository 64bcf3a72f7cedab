#pragma once

#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

#include "backend/cache_store.h"

namespace sluice::cpu {

inline constexpr size_t kCacheLine = 64;

// Uninitialised memory, aligned to a cache line, and on huge pages when it is large. Pages become
// resident as they are first touched.
class Block {
 public:
  Block() = default;
  explicit Block(size_t bytes);

  // Makes it at least this large. The contents are lost if it grows.
  void reserve(size_t bytes);

  size_t size() const { return size_; }
  template <typename T = std::byte>
  T* data() const {
    return static_cast<T*>(memory_.get());
  }

 private:
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };
  std::unique_ptr<void, Free> memory_;
  size_t size_ = 0;
};

// Memory for weights. Consecutive allocations are adjacent, so a prefetch that runs off the end of
// one matrix lands in the next.
class Arena {
 public:
  std::byte* allocate(size_t bytes);

 private:
  std::vector<Block> blocks_;
  size_t used_ = 0;  // of the last block
};

class HostCacheStore : public CacheStore {
  std::shared_ptr<std::byte> allocate(size_t bytes) override {
    const auto block = std::make_shared<Block>(bytes);
    return {block, block->data()};
  }
  void copy_bytes(std::byte* to, const std::byte* from, size_t bytes, Direction) override {
    std::memcpy(to, from, bytes);
  }
};

}  // namespace sluice::cpu
