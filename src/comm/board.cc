#include "comm/board.h"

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
constexpr int kMostMissedBeats = kRankDeadline / kBeat * 3 / 4;
constexpr auto kRankSpinTime = std::chrono::milliseconds(1);

// std::atomic's own waiting is private to a process. A wait ends after a second at the latest.
void futex(std::atomic<uint32_t>& word, int operation, uint32_t value) {
  const timespec timeout = {.tv_sec = 1, .tv_nsec = 0};
  syscall(SYS_futex, &word, operation, value, &timeout, nullptr, 0);
}

}  // namespace

void Board::initialise(int ranks) {
  ranks_ = ranks;
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  for (Seat& seat : seats_) pthread_mutex_init(&seat.held_while_alive, &attributes);
  pthread_mutexattr_destroy(&attributes);
}

void Board::ring(int rank) {
  Seat& seat = seats_[rank];
  ++seat.rings;
  if (seat.asleep) futex(seat.rings, FUTEX_WAKE, 1);
}

void Board::wait_until(int rank, FunctionRef<bool()> done) {
  Seat& seat = seats_[rank];
  while (true) {
    const uint32_t rings = seat.rings;
    if (failed_) throw DeviceError(failure_.data());
    if (done()) return;
    note_progress();
    // It yields as it spins, because the rank that it waits for may need this very CPU.
    const auto tired = std::chrono::steady_clock::now() + kRankSpinTime;
    while (seat.rings == rings && std::chrono::steady_clock::now() < tired)
      std::this_thread::yield();
    if (seat.rings != rings) continue;
    seat.asleep = true;
    while (seat.rings == rings) {
      futex(seat.rings, FUTEX_WAIT, rings);
      note_progress();
    }
    seat.asleep = false;
  }
}

void Board::fail(int rank, std::string_view what_it_did) noexcept {
  if (failure_claimed_.exchange(true)) return;
  std::snprintf(failure_.data(), failure_.size(), "rank %d %.*s", rank,
                static_cast<int>(what_it_did.size()), what_it_did.data());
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
  Board::Seat& seat = board_.seats_[rank_];
  pthread_mutex_lock(&seat.held_while_alive);
  uint32_t rings = 0;
  for (std::unique_lock lock(mutex_); !closed_.wait_for(lock, kBeat, [&] { return closing_; });) {
    ++seat.beats;
    const bool unchanged = std::exchange(rings, seat.rings) == seat.rings;
    for (int peer = 0; peer < board_.ranks_; ++peer) {
      if (peer != rank_) check(peer, seat.asleep && unchanged);
    }
  }
  seat.left = true;
  pthread_mutex_unlock(&seat.held_while_alive);
}

void Watchdog::check(int peer, bool waits_in_vain) {
  Board::Seat& seat = board_.seats_[peer];
  const int state = pthread_mutex_trylock(&seat.held_while_alive);
  if (state == EOWNERDEAD) board_.fail(peer, "has died");
  if (state == 0 || state == EOWNERDEAD) pthread_mutex_unlock(&seat.held_while_alive);

  // A rank that has finished its part may leave while the others still finish theirs.
  const bool beats = std::exchange(last_beats_[peer], seat.beats) != seat.beats;
  const bool is_missed = seat.left ? waits_in_vain : !beats;
  missed_beats_[peer] = is_missed ? missed_beats_[peer] + 1 : 0;
  if (missed_beats_[peer] < kMostMissedBeats) return;
  board_.fail(peer, seat.left ? "has left the group" : "has stopped responding");
  // Whoever was reporting a failure may have been stopped halfway.
  if (missed_beats_[peer] > kMostMissedBeats && !board_.failed_) board_.failure_claimed_ = false;
}

}  // namespace sluice
