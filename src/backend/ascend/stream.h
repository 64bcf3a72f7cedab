#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "backend/ascend/cann/acl.h"
#include "comm/transport.h"
#include "sluice/error.h"

namespace sluice::ascend {

inline constexpr size_t kArenaAlignment = 512;

enum class Place { kDevice, kPinnedHost };

// The NPUs that ASCEND_RT_VISIBLE_DEVICES leaves, which CANN numbers from 0. Starts CANN.
int visible_devices();

// Work has passed its deadline and still holds the NPU, so nothing else can be tried.
struct StuckError : DeviceError {
  using DeviceError::DeviceError;
};

// How long a kernel waits for another rank.
std::chrono::seconds exec_timeout();

// One NPU, held open, and the one queue of work on it. It must outlive the memory that it gives.
class NpuStream {
 public:
  // `peers`, if any, are the ranks that queued work may wait for.
  NpuStream(int device, Transport* peers);
  NpuStream(const NpuStream&) = delete;
  NpuStream& operator=(const NpuStream&) = delete;
  ~NpuStream();

  // CANN keeps the current device per thread, and a back end is called from more than one.
  void make_current() const;
  // 0 if CANN does not say.
  int cube_cores() const { return cube_cores_; }
  bool is_busy() const { return busy_; }
  // To queue work on.
  acl::Stream queue();
  // Returns at once if nothing is queued. Throws DeviceError if the work failed, or a peer did.
  void synchronize(const char* work);
  void limit_waits(std::chrono::seconds limit) { wait_limit_ = limit; }
  // For destructors. False if the work is stuck, so that what it uses must be left as it is.
  bool finish() noexcept;

  std::shared_ptr<std::byte> allocate(size_t bytes, Place place);

 private:
  bool ends_within(int milliseconds) const;
  // Stops work that waits for a lost rank, so that its memory can be freed for the next load.
  void abort();

  int device_;
  Transport* peers_;
  acl::Context context_ = nullptr;
  acl::Stream stream_ = nullptr;
  std::optional<std::chrono::seconds> wait_limit_;
  int cube_cores_ = 0;
  bool busy_ = false;
  bool stuck_ = false;
};

// Hands out memory like a stack, and grows to the most that was ever out at once.
class Arena {
 public:
  struct Mark {
    size_t block = 0;
    size_t used = 0;   // of that block
    size_t taken = 0;  // of all blocks
  };

  Arena(NpuStream& stream, Place place) : stream_(stream), place_(place) {}

  std::byte* take(size_t bytes);
  Mark mark() const { return top_; }
  void rewind(const Mark& mark) { top_ = mark; }
  // Rewinds to the start and merges the blocks, so no queued work may use them.
  // Returns whether that moved the memory.
  bool reset();

 private:
  struct Block {
    std::shared_ptr<std::byte> memory;
    size_t bytes;
  };

  void add_block(size_t bytes);

  NpuStream& stream_;
  Place place_;
  std::vector<Block> blocks_;
  Mark top_;
  size_t max_taken_ = 0;
};

}  // namespace sluice::ascend
