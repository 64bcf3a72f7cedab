#include "backend/cuda/rates.h"

#include <algorithm>
#include <chrono>

#include "backend/cuda/kernels/probes.h"

namespace sluice::cuda {
namespace {

// `launch` returns how much work it has queued.
double best_rate(const Context& context, FunctionRef<double()> launch) {
  constexpr int kTrials = 4;
  constexpr int kLaunches = 8;
  double best = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    context.synchronize();
    const auto start = std::chrono::steady_clock::now();
    double work = 0;
    for (int i = 0; i < kLaunches; ++i) work += launch();
    context.synchronize();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    best = std::max(best, work / elapsed.count());
  }
  return best;
}

}  // namespace

DeviceRates measure_rates(const Context& context) {
  const Gpu& gpu = context.gpu();
  const int64_t bytes = int64_t{gpu.multiprocessors} << 24;  // far more than L2 holds
  const DeviceMemory memory(bytes);
  auto* const sink = memory.data<float>();
  fill_with_noise(gpu, memory.data(), bytes);
  const auto read = [&] {
    read_memory(gpu, memory.data(), bytes, sink);
    return static_cast<double>(bytes);
  };
  return {
      .bytes_per_second = best_rate(context, read),
      .int8_ops_per_second = best_rate(context, [&] { return multiply_tiles(gpu, true, sink); }),
      .float_ops_per_second = best_rate(context, [&] { return multiply_tiles(gpu, false, sink); })};
}

}  // namespace sluice::cuda
