#pragma once

// The fused dispatch-FFN-combine operator: what its cores agree on.
//
// 1. Vector cores count their tokens' pairs by expert, and each rank gives all ranks its totals.
//    Every row then has a known place in its expert's window, so none can lack room.
// 2. They put the rows there, a wave of experts at a time.
// 3. Cube cores multiply a wave by gate and up once it has arrived, and by down once the vector
//    cores have applied SwiGLU to it.
// 4. Vector cores put each result into its token's window, and then sum their own tokens' results.
//
// A rank can be at most one launch ahead of another, and then only with its counts.

#include "backend/ascend/kernels/core.h"

namespace sluice::ascend::kernels {

// One core's view of all ranks' windows. After a failed wait it must touch nothing more.
class Windows {
 public:
  AICORE explicit Windows(const MoeLaunch& launch)
      : launch_(launch), deadline_(ticks() + launch.timeout_ticks) {
    refresh(own_signal(kEpoch), sizeof(int32_t));
    epoch_ = read_global<int32_t>(own_signal(kEpoch));
  }

  AICORE Address own() const { return launch_.windows[launch_.rank]; }
  AICORE Address own_signal(int index) const { return signal(launch_.rank, index); }
  AICORE int32_t next_epoch() const { return (epoch_ + 1) & 0xFFFF; }

  // [sending rank, physical expert]
  AICORE Matrix<int32_t> counts_on(int rank) const {
    const Matrix<int32_t> both = {launch_.windows[rank] + launch_.window.counts,
                                  kMaxPhysicalExperts};
    return both.at(epoch_ % 2 * kMaxRanks);
  }

  // These two announce stores that have ended.
  AICORE void add(int rank, int index, int32_t amount) const {
    if (amount > 0) notify(signal(rank, index), amount, pto::comm::NotifyOp::AtomicAdd);
  }
  AICORE void set(int rank, int index, int32_t value) const {
    notify(signal(rank, index), value, pto::comm::NotifyOp::Set);
  }

  // It stays so, since the counters are then left as they were.
  AICORE bool has_failed() const {
    return test_signal(own_signal(kFailed), pto::comm::WaitCmp::NE, 0);
  }

  AICORE bool await_total(int index, int32_t total) const {
    return await(index, pto::comm::WaitCmp::GE, total);
  }

  AICORE bool await_counts() const {
    for (int rank = 0; rank < launch_.ranks; ++rank) {
      if (!await(kCountsFrom + rank, pto::comm::WaitCmp::NE, epoch_)) return false;
    }
    return true;
  }

 private:
  AICORE Address signal(int rank, int index) const {
    return launch_.windows[rank] + static_cast<uint64_t>(index) * kSignalBytes;
  }

  AICORE bool await(int index, pto::comm::WaitCmp comparison, int32_t value) const {
    while (!test_signal(own_signal(index), comparison, value)) {
      if (has_failed()) return false;
      if (ticks() > deadline_) set(launch_.rank, kFailed, 1 + index);
    }
    return true;
  }

  const MoeLaunch& launch_;
  uint64_t deadline_;
  int32_t epoch_;
};

AICORE inline int first_of_wave(const MoeLaunch& launch, int wave) {
  return lesser(launch.local_experts, wave * blocks_of(launch.local_experts, kWaves));
}

// Where each local expert's rows lie in this rank's window. It needs all ranks' counts.
class Arrivals {
 public:
  AICORE Arrivals(const MoeLaunch& launch, const Windows& windows) : launch_(launch) {
    const int experts = launch.local_experts;
    for (int expert = 0; expert <= experts; ++expert) starts_[expert] = 0;
    for (int rank = 0; rank < launch.ranks; ++rank) {
      const Matrix<int32_t> counts = windows.counts_on(launch.rank).at(rank, launch.rank * experts);
      refresh(counts.address, experts * sizeof(int32_t));
      for (int expert = 0; expert < experts; ++expert)
        starts_[expert + 1] += read_global<int32_t>(counts.at(0, expert).address);
    }
    for (int expert = 0; expert < experts; ++expert) starts_[expert + 1] += starts_[expert];
  }

  AICORE int first_row(int expert) const { return starts_[expert]; }
  AICORE int rows(int expert) const { return starts_[expert + 1] - starts_[expert]; }
  AICORE int wave_rows(int wave) const {
    return starts_[first_of_wave(launch_, wave + 1)] - starts_[first_of_wave(launch_, wave)];
  }

 private:
  const MoeLaunch& launch_;
  int32_t starts_[kMaxPhysicalExperts + 1];
};

// Some rows of one expert, and one block of columns.
struct ExpertTask {
  int expert;
  int first_row;
  int rows;
  int first_col;
  int cols;
};

// This core's share of a wave, which is cut into tiles of `tile_rows` x `tile_cols`.
class WaveTasks {
 public:
  struct Tiling {
    int tile_rows;
    int tile_cols;
    int cols;
    int cores;
  };

  AICORE WaveTasks(const MoeLaunch& launch, const Arrivals& arrivals, int wave, Tiling tiling,
                   Turns& turns)
      : arrivals_(arrivals),
        tiling_(tiling),
        turns_(turns),
        expert_(first_of_wave(launch, wave) - 1),
        end_expert_(first_of_wave(launch, wave + 1)) {}

  AICORE bool next(ExpertTask& task) {
    const int col_blocks = blocks_of(tiling_.cols, tiling_.tile_cols);
    for (index_ += tiling_.cores; index_ >= count_; index_ = turns_.first_of(count_)) {
      if (++expert_ >= end_expert_) return false;
      count_ = blocks_of(arrivals_.rows(expert_), tiling_.tile_rows) * col_blocks;
    }
    const int row = index_ / col_blocks * tiling_.tile_rows;
    const int col = index_ % col_blocks * tiling_.tile_cols;
    task = {expert_, arrivals_.first_row(expert_) + row,
            lesser(tiling_.tile_rows, arrivals_.rows(expert_) - row), col,
            lesser(tiling_.tile_cols, tiling_.cols - col)};
    return true;
  }

 private:
  const Arrivals& arrivals_;
  Tiling tiling_;
  Turns& turns_;
  int expert_;
  int end_expert_;
  int index_ = 0;
  int count_ = 0;
};

// The outputs of a cube's task. Each task adds its rows to its wave's counter.
inline constexpr int kProductCols = 128;

}  // namespace sluice::ascend::kernels
