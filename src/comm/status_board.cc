#include "comm/status_board.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <utility>

#include "base/progress.h"
#include "comm/transport.h"
#include "sluice/error.h"

namespace sluice {
namespace {

constexpr auto kBeat = std::chrono::milliseconds(200);
// Counted in the watcher's own beats, so that stopping and resuming all ranks is harmless.
constexpr int kMaxMissedBeats = kRankDeadline / kBeat * 3 / 4;
// Longer than ranks usually wait for each other within a step, since waking from sleep is slow.
constexpr auto kRankSpinTime = std::chrono::milliseconds(4);

// std::atomic's own waiting is private to a process. A wait ends after a second at the latest.
void futex(std::atomic<uint32_t>& word, int operation, uint32_t value) {
  const timespec timeout = {.tv_sec = 1, .tv_nsec = 0};
  syscall(SYS_futex, &word, operation, value, &timeout, nullptr, 0);
}

}  // namespace

void StatusBoard::initialise(int ranks) {
  ranks_ = ranks;
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  for (RankStatus& status : statuses_) pthread_mutex_init(&status.held_while_alive, &attributes);
  pthread_mutexattr_destroy(&attributes);
}

void StatusBoard::ring(int rank) {
  RankStatus& status = statuses_[rank];
  ++status.rings;
  if (status.asleep) futex(status.rings, FUTEX_WAKE, 1);
}

void StatusBoard::wait_until(int rank, FunctionRef<bool()> done) {
  RankStatus& status = statuses_[rank];
  while (true) {
    const uint32_t rings = status.rings;
    if (failed_) throw DeviceError(failure_.data());
    if (done()) return;
    note_progress();
    // It yields as it spins, because the rank that it waits for may need this very CPU.
    const auto tired = std::chrono::steady_clock::now() + kRankSpinTime;
    while (status.rings == rings && std::chrono::steady_clock::now() < tired)
      std::this_thread::yield();
    if (status.rings != rings) continue;
    status.asleep = true;
    while (status.rings == rings) {
      futex(status.rings, FUTEX_WAIT, rings);
      note_progress();
    }
    status.asleep = false;
  }
}

void StatusBoard::fail(int rank, std::string_view what_it_did) noexcept {
  if (failure_claimed_.exchange(true)) return;
  std::snprintf(failure_.data(), failure_.size(), "rank %d %.*s", rank,
                static_cast<int>(what_it_did.size()), what_it_did.data());
  lost_rank_ = rank;
  failed_ = true;
  for (int peer = 0; peer < ranks_; ++peer) ring(peer);
}

Watchdog::~Watchdog() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  closed_.notify_one();
  thread_.join();
}

void Watchdog::watch() {
  StatusBoard::RankStatus& status = board_.statuses_[rank_];
  pthread_mutex_lock(&status.held_while_alive);
  uint32_t rings = 0;
  for (std::unique_lock lock(mutex_); !closed_.wait_for(lock, kBeat, [&] { return closing_; });) {
    ++status.beats;
    const bool unchanged = std::exchange(rings, status.rings) == status.rings;
    for (int peer = 0; peer < board_.ranks_; ++peer) {
      if (peer != rank_) check(peer, status.asleep && unchanged);
    }
  }
  status.left = true;
  pthread_mutex_unlock(&status.held_while_alive);
}

void Watchdog::check(int peer, bool waits_in_vain) {
  StatusBoard::RankStatus& status = board_.statuses_[peer];
  const int state = pthread_mutex_trylock(&status.held_while_alive);
  if (state == EOWNERDEAD) board_.fail(peer, "has died");
  if (state == 0 || state == EOWNERDEAD) pthread_mutex_unlock(&status.held_while_alive);

  // A rank that has finished its part may leave while the others still finish theirs.
  const bool beats = std::exchange(last_beats_[peer], status.beats) != status.beats;
  const bool is_missed = status.left ? waits_in_vain : !beats;
  missed_beats_[peer] = is_missed ? missed_beats_[peer] + 1 : 0;
  if (missed_beats_[peer] < kMaxMissedBeats) return;
  board_.fail(peer, status.left ? "has left the group" : "has stopped responding");
  // Whoever was reporting a failure may have been stopped halfway.
  if (missed_beats_[peer] > kMaxMissedBeats && !board_.failed_) board_.failure_claimed_ = false;
}

}  // namespace sluice
