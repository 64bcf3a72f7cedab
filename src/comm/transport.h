#pragma once

#include <chrono>
#include <cstddef>
#include <span>
#include <string_view>

#include "base/function_ref.h"

namespace sluice {

inline constexpr int kMaxHostRanks = 64;  // that shared memory joins

// Between two ranks, each channel keeps its order and has its own bounded queue.
enum class Channel { kControl, kRows, kResults };
inline constexpr int kChannels = 3;

inline constexpr size_t kMessageBytes = 128 << 10;

// A rank that has died, or has been stopped for this long, is an error on all the others.
inline constexpr std::chrono::seconds kRankDeadline{10};

// Messages between the ranks of a group, written and read in place. One thread calls it at a time,
// and only `wait_until` blocks. Messages are aligned to 16 bytes and are never empty.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Room for kMessageBytes, or null while the queue is full. It stays the same until `send`.
  virtual std::byte* reserve(int peer, Channel channel) = 0;
  virtual void send(int peer, Channel channel, size_t bytes) = 0;

  // The oldest message, or an empty span. It stays the same until `release`.
  virtual std::span<const std::byte> peek(int peer, Channel channel) = 0;
  virtual void release(int peer, Channel channel) = 0;

  // Returns once `done` holds, which it tries whenever a queue may have changed. It spins briefly
  // and then sleeps. Throws DeviceError, naming the rank, if one has died, stopped or failed.
  // Waiting notes progress at least once a second: only the rank that is waited for can be stuck.
  virtual void wait_until(FunctionRef<bool()> done) = 0;
  // Throws as that does, without waiting.
  void check() {
    wait_until([] { return true; });
  }

  // Makes the other ranks' waits throw, with this reason. The group is of no use afterwards.
  // Any thread may call it at any time.
  virtual void fail(std::string_view reason) noexcept = 0;
};

}  // namespace sluice
