#pragma once

#include <algorithm>

#include "plan/plan.h"

namespace sluice {

// Learns how many rows of prompts a step can take while decoding still gives its tokens in time.
class Pacer {
 public:
  explicit Pacer(const Limits& limits)
      : target_seconds_(limits.inter_token_ms / 1e3),
        max_rows_(limits.max_batched_tokens),
        rows_(max_rows_) {}

  int prompt_rows() const { return rows_; }

  // `prompt_rows` is the most that any rank had in the step.
  void observe(int prompt_rows, double seconds) {
    if (target_seconds_ == 0) return;
    if (prompt_rows == 0) {
      decode_seconds_ = seconds;
      return;
    }
    // Where decoding alone is too slow for the target, prompts still get half of the time.
    const double allowed = std::max(kMargin * target_seconds_, 2 * decode_seconds_);
    // A step has a fixed cost, so scaling a short one up errs on the safe side.
    const auto fitting = static_cast<int>(
        std::min<double>(std::max(kMinRows, prompt_rows * allowed / seconds), max_rows_));
    if (!has_observed_ || seconds > allowed || fitting > rows_) rows_ = fitting;
    has_observed_ = true;
  }

 private:
  static constexpr double kMargin = 0.85;
  static constexpr double kMinRows = 16;

  double target_seconds_;
  int max_rows_;
  int rows_;
  double decode_seconds_ = 0;
  bool has_observed_ = false;
};

}  // namespace sluice
