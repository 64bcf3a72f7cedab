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
  struct Tally {
    std::shared_ptr<std::byte> choices;  // of the latest step, in pinned memory
    std::vector<int64_t> load;
  };

  Context& context_;
  MoeSpec spec_;
  AscendLinear logits_;
  std::shared_ptr<Tally> tally_;
};

}  // namespace sluice::ascend
