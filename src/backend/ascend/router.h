#pragma once

#include "backend/ascend/linear.h"

namespace sluice::ascend {

struct AscendRouting : Routing {
  AscendRouting(Context& context, const MoeSpec& spec);

  Tensor experts, weights;  // [max tokens, top_k]
  Tensor shared_weights;    // [max tokens, 1], if there is a shared expert
};

class AscendRouter : public Router {
 public:
  AscendRouter(Context& context, Packer& packer, const MoeSpec& spec, const MoeWeights& weights);

  void route(const Tensor& x, const AscendRouting& routing);
  // Waits for the device.
  std::vector<int64_t> expert_load() const override;

 private:
  void count_choices() const;

  Context& context_;
  MoeSpec spec_;
  AscendLinear logits_;  // of the experts, and then of the shared gate
  // A step's choices follow it to the host, and are counted once it is known to have ended.
  std::shared_ptr<std::byte> choices_;
  mutable int64_t uncounted_ = 0;
  mutable std::vector<int64_t> load_;
};

}  // namespace sluice::ascend
