#include "backend/ascend/rates.h"

#include <algorithm>
#include <chrono>

namespace sluice::ascend {
namespace {

double best_rate(Context& context, double amount, FunctionRef<void()> work) {
  constexpr int kTrials = 3;
  double best = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    context.synchronize();
    const auto start = std::chrono::steady_clock::now();
    work();
    context.synchronize();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::max(best, amount / taken.count());
  }
  return best;
}

}  // namespace

DeviceRates measure_rates(Context& context) {
  constexpr int64_t kSide = 8192;
  constexpr int64_t kCopiedBytes = 1 << 30;
  constexpr double kOps = 2.0 * kSide * kSide * kSide;
  const Tensor halves = context.zeros(context.half(), {kSide, kSide});
  const Tensor codes = context.zeros(Type::kInt8, halves.dims);
  const Tensor scales = context.zeros(Type::kF32, {kSide});
  const Tensor out = context.allocate(halves.type, halves.dims);
  const Tensor bytes = context.zeros(Type::kInt8, {2, kCopiedBytes});
  const auto copy = [&] { context.copy_bytes(bytes.rows(0, 1), bytes.rows(1, 1)); };
  const auto int8_product = [&] {
    context.launch(aclnn::kQuantMatmul, codes, codes, scales, scales, {}, {}, {}, {}, {}, false,
                   true, 0, out);
  };
  const auto float_product = [&] {
    context.launch(aclnn::kMatmul, halves, halves.transposed(), out, 0);
  };
  return {.bytes_per_second = best_rate(context, 2.0 * kCopiedBytes, copy),
          .int8_ops_per_second = best_rate(context, kOps, int8_product),
          .float_ops_per_second = best_rate(context, kOps, float_product)};
}

}  // namespace sluice::ascend
