#pragma once

#include <cstdint>
#include <vector>

#include "backend/cpu/linear.h"

namespace sluice::cpu {

// Per token and active expert. The shared expert, if any, comes last with the id `spec.experts`.
struct CpuRouting : Routing {
  CpuRouting(const MoeSpec& spec, int max_tokens)
      : experts(static_cast<size_t>(max_tokens) * spec.active_experts()), weights(experts.size()) {}

  std::vector<int32_t> experts;
  std::vector<float> weights;
};

class CpuRouter : public Router {
 public:
  // `scores` holds the logits while `route` runs; all layers can share it.
  CpuRouter(Context& context, const MoeSpec& spec, const MoeWeights& weights, Block& scores);

  void route(const CpuBuffer& in, int rows, CpuRouting& routing);
  std::vector<int64_t> expert_load() const override { return load_; }

 private:
  void choose(float* scores, int32_t* experts, float* weights) const;

  Context& context_;
  MoeSpec spec_;
  CpuLinear gates_;  // an output per expert, then the shared expert's gate
  Block& scores_;
  std::vector<int64_t> load_;
};

}  // namespace sluice::cpu
