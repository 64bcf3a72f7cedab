#pragma once

#include <array>
#include <string_view>

#include "base/clock.h"

namespace sluice {

// The ops of a back end, as a profile groups them.
enum class Op {
  kLinear,
  kExperts,
  kHead,
  kAttention,
  kGatedDelta,
  kRoute,
  kSample,
  kRows,
  kGather,
  kStreams
};

inline constexpr std::array<std::string_view, 10> kOpNames = {
    "linear", "dispatch_ffn_combine", "head",   "attention", "gated_delta", "route", "sample",
    "rows",   "all_gather",           "streams"};

template <typename T>
struct ByOp : std::array<T, kOpNames.size()> {
  T& of(Op op) { return (*this)[static_cast<size_t>(op)]; }
};

// Adds the length of its own life to a total.
class Stopwatch {
 public:
  explicit Stopwatch(double& seconds) : seconds_(seconds) {}
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  ~Stopwatch() { seconds_ += seconds_since(start_); }

 private:
  double& seconds_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace sluice
