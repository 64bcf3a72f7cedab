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

double product_ops(int64_t side) { return 2.0 * side * side * side; }

// With square matrices of this side.
DeviceRates rates_at(Context& context, int64_t side) {
  const int64_t copied_bytes = 16 * side * side;
  const Tensor halves = context.zeros(context.half(), {side, side});
  const Tensor codes = context.zeros(Type::kInt8, halves.dims);
  const Tensor scales = context.zeros(Type::kF32, {side});
  const Tensor out = context.allocate(halves.type, halves.dims);
  const Tensor bytes = context.zeros(Type::kInt8, {2, copied_bytes});
  const auto copy = [&] { context.copy_bytes(bytes.rows(0, 1), bytes.rows(1, 1)); };
  const auto int8_product = [&] {
    context.launch(aclnn::kQuantMatmul, codes, codes, scales, scales, {}, {}, {}, {}, {}, false,
                   true, 0, out);
  };
  const auto float_product = [&] {
    context.launch(aclnn::kMatmul, halves, halves.transposed(), out, 0);
  };
  return {.bytes_per_second = best_rate(context, 2.0 * copied_bytes, copy),
          .int8_ops_per_second = best_rate(context, product_ops(side), int8_product),
          .float_ops_per_second = best_rate(context, product_ops(side), float_product)};
}

}  // namespace

// The work grows until a launch's own cost is lost in it.
DeviceRates measure_rates(Context& context) {
  constexpr int64_t kMaxSide = 8192;
  constexpr double kEnoughSeconds = 0.01;
  for (int64_t side = 512;; side *= 2) {
    const DeviceRates rates = rates_at(context, side);
    if (side == kMaxSide || product_ops(side) / rates.float_ops_per_second > kEnoughSeconds)
      return rates;
  }
}

}  // namespace sluice::ascend
