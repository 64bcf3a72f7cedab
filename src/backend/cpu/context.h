#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/memory.h"
#include "base/numbers.h"
#include "base/thread_pool.h"
#include "plan/plan.h"
#include "spec/partition.h"

namespace sluice::cpu {

// What all the ops of one CPU back end share.
class Context {
 public:
  Context(const Kernels& chosen, int threads, const Limits& planned, const NumaNodes& nodes)
      : kernels(chosen),
        limits(planned),
        pool(threads, nodes),
        arenas_(pool.nodes() == 1 ? 1 : pool.nodes() + 1),
        scratch_(threads) {}

  // A node's panels, which only its threads may touch first; and the small tables beside them.
  Arena& weights_of(int node) { return arenas_[node]; }
  Arena& tables() { return arenas_.back(); }

  // Each thread's own memory, for the length of one task. Ops reserve theirs while loading.
  void reserve_scratch(size_t bytes) {
    for (Block& block : scratch_) block.reserve(bytes);
  }
  template <typename T = std::byte>
  T* scratch(int thread) const {
    return scratch_[thread].data<T>();
  }

  // Enough tasks that threads finish together, though some run slower than others.
  int balanced_tasks() const { return pool.size() == 1 ? 1 : 8 * pool.size(); }

  static constexpr int kMinTaskRows = 4;  // so few are not worth waking other threads for

  // Calls work(row, thread) for each row.
  template <typename Work>
  void for_each_row(int rows, Work work) {
    const int per_task = std::max(kMinTaskRows, ceil_div(rows, balanced_tasks()));
    pool.run(ceil_div(rows, per_task), [&](int task, int thread) {
      const int end = std::min(rows, (task + 1) * per_task);
      for (int row = task * per_task; row < end; ++row) work(row, thread);
    });
  }

  Stopwatch time(Op op) { return Stopwatch(op_seconds.of(op)); }

  const Kernels& kernels;
  const Limits limits;
  ThreadPool pool;
  Block encoded_inputs;  // of the matrix op that is running
  Block between_stages;  // of an op whose threads share heads or sums
  Block indexer_workspace;
  ByOp<double> op_seconds = {};

 private:
  std::vector<Arena> arenas_;
  std::vector<Block> scratch_;
};

// FP32 rows, with no gap between them.
struct CpuBuffer : Buffer {
  float* row(int index) const { return memory.data<float>() + static_cast<size_t>(index) * cols; }
  void read(int first_row, std::span<float> values) const override {
    std::copy_n(row(first_row), values.size(), values.data());
  }
  void write(int width, std::span<const float> values) override {
    cols = width;
    overwrite(0, values);
  }
  void overwrite(int first_row, std::span<const float> values) override {
    std::ranges::copy(values, row(first_row));
  }

  BufferKind kind = BufferKind::kResidual;
  int cols = 0;
  Block memory;
};

inline CpuBuffer& own(Buffer& buffer) { return static_cast<CpuBuffer&>(buffer); }
inline const CpuBuffer& own(const Buffer& buffer) { return static_cast<const CpuBuffer&>(buffer); }

}  // namespace sluice::cpu
