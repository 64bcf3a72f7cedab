#pragma once

// What the ranks of one host know of each other. It lies in shared memory, which starts as zeros.

#include <pthread.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <string_view>
#include <thread>

#include "base/function_ref.h"

namespace sluice {

class StatusBoard {
 public:
  // Once, before any rank uses it.
  void initialise(int ranks);

  // Wakes a rank that waits.
  void ring(int rank);
  // As `Transport::wait_until`.
  void wait_until(int rank, FunctionRef<bool()> done);
  // The first reason stands.
  void fail(int rank, std::string_view what_it_did) noexcept;
  // The rank that this reason is about.
  std::optional<int> lost_rank() const {
    return failed_ ? std::optional(lost_rank_) : std::nullopt;
  }

 private:
  friend class Watchdog;

  struct alignas(64) RankStatus {
    std::atomic<uint32_t> rings;
    std::atomic<bool> asleep;
    std::atomic<uint32_t> beats;
    std::atomic<bool> left;
    pthread_mutex_t held_while_alive;
  };

  int ranks_;
  std::array<RankStatus, kMaxHostRanks> statuses_;
  std::atomic<bool> failure_claimed_;
  std::atomic<bool> failed_;
  int lost_rank_;
  std::array<char, 2048> failure_;
};

// A thread that shows its rank to be alive however long it computes, and watches the others.
class Watchdog {
 public:
  Watchdog(StatusBoard& board, int rank)
      : board_(board), rank_(rank), thread_([this] { watch(); }) {}
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

 private:
  void watch();
  void check(int peer, bool waits_in_vain);

  StatusBoard& board_;
  int rank_;
  std::array<uint32_t, kMaxHostRanks> last_beats_ = {};
  std::array<int, kMaxHostRanks> missed_beats_ = {};
  std::mutex mutex_;
  std::condition_variable closed_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace sluice
