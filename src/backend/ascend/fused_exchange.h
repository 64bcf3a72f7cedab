#pragma once

#include <array>
#include <chrono>

#include "backend/ascend/experts.h"
#include "backend/ascend/router.h"

namespace sluice::ascend {

// One rank's end of sluice's fused operator, for all layers. See kernels/moe_protocol.h.
class FusedExchange {
 public:
  // The ranks of `transport`, if any, all call it together, and all throw if any cannot take part.
  FusedExchange(Context& context, Transport* transport, int64_t hidden, int top_k);
  FusedExchange(const FusedExchange&) = delete;
  FusedExchange& operator=(const FusedExchange&) = delete;
  // A window that others may have open is never freed.
  ~FusedExchange();

  // As `Exchange::run`.
  void run(const AscendExperts& experts, const Tensor& x, const AscendRouting& routing,
           int max_rank_rows, float scale, const Tensor& residual);
  // Waits for the device. Throws DeviceError if a launch gave up waiting.
  void check_ranks() const;
  // All ranks call it together.
  void disconnect();
  // For when no other rank has the window open, so that it can be freed.
  void forget_ranks();

 private:
  using Key = std::array<char, acl::kIpcKeyBytes>;

  int64_t capacity(int64_t rows) const { return rows * launch_.ranks * launch_.top_k; }
  void connect();
  void close_imports();

  Context& context_;
  Transport* transport_;
  std::chrono::seconds timeout_;
  int round_rows_;
  kernels::MoeLaunch launch_ = {};  // what all launches share
  Tensor window_;
  std::optional<Key> exported_;
  std::vector<Key> imported_;
};

}  // namespace sluice::ascend
