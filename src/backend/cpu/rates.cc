#include "backend/cpu/rates.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>

#include "base/host.h"

namespace sluice::cpu {
namespace {

// The best rate over several tries, since a limit is what the machine does when undisturbed.
// `work(task)` returns how much it did.
double best_rate(ThreadPool& pool, int tasks, FunctionRef<double(int)> work) {
  constexpr int kTries = 8;
  double best = 0;
  for (int attempt = 0; attempt < kTries; ++attempt) {
    std::atomic<double> done = 0;
    const auto start = std::chrono::steady_clock::now();
    pool.run(tasks, [&](int task, int) { done += work(task); });
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    best = std::max(best, done / elapsed.count());
  }
  return best;
}

}  // namespace

DeviceRates measure_rates(Context& context) {
  constexpr int64_t kPieceBytes = 4 << 20;
  constexpr int64_t kProbeBytes = int64_t{1} << 30;  // well past any cache
  constexpr int kRounds = 1 << 18;
  const Kernels& kernels = context.kernels;

  const auto pieces =
      static_cast<int>(std::clamp(available_memory() / 2, kPieceBytes, kProbeBytes) / kPieceBytes);
  const Block memory(pieces * kPieceBytes);
  context.pool.run(pieces, [&](int piece, int) {
    std::memset(memory.data() + piece * kPieceBytes, 1, kPieceBytes);
  });
  const auto arithmetic_rate = [&](DType format) {
    return best_rate(context.pool, 32 * context.pool.size(),
                     [&](int) { return kernels.spin_arithmetic(format, kRounds); });
  };
  const auto reading_rate = [&](int ways) {
    return best_rate(context.pool, pieces, [&](int piece) {
      kernels.read_memory(memory.data() + piece * kPieceBytes, kPieceBytes, ways);
      return static_cast<double>(kPieceBytes);
    });
  };
  // Some CPUs keep more misses in flight with several interleaved runs, and some with one.
  return {.bytes_per_second = std::max(reading_rate(1), reading_rate(4)),
          .int8_ops_per_second = arithmetic_rate(DType::kInt8),
          .float_ops_per_second = arithmetic_rate(DType::kBf16)};
}

}  // namespace sluice::cpu
