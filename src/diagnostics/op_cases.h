#pragma once

#include <functional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "plan/plan.h"

namespace sluice {

struct OpResult {
  int cols = 1;
  std::vector<float> values;  // [rows, cols]
};

// FP32 sums of some thousand terms, in another order.
inline constexpr double kFp32Rounding = 2e-5;

// A few calls that every back end must answer alike.
struct OpCase {
  std::string name;
  double limit = 0;  // on the relative L2 error of any row
  std::function<OpResult(Backend)> run;
};

// The back end must have been made with these limits.
inline constexpr Limits kOpCaseLimits = {.max_model_len = 512,
                                         .max_sequences = 4,
                                         .max_batched_tokens = 256,
                                         .max_outputs = 32,
                                         .kv_pages = 16,
                                         .state_slots = 6};

// Each op at sizes that fit no vector, and at the head sizes of real models.
std::vector<OpCase> op_cases(const DeviceProfile& device);

// The worst row's relative L2 distance. Rows that are not finite must be so on both sides.
double worst_row_error(const OpResult& actual, const OpResult& expected);

}  // namespace sluice
