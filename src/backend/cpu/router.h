#pragma once

#include <cstdint>
#include <vector>

#include "backend/cpu/linear.h"

namespace sluice::cpu {

// Per token and slot. The shared expert, if any, has the last slot and the id `spec.experts`.
struct CpuRouting : Routing {
  CpuRouting(const MoeSpec& spec, int max_tokens)
      : experts(static_cast<size_t>(max_tokens) * spec.slots()), weights(experts.size()) {}

  std::vector<int32_t> experts;
  std::vector<float> weights;
};

class CpuRouter : public Router {
 public:
  // `scores` holds the logits while `route` runs; all layers can share it.
  CpuRouter(Context& context, const MoeSpec& spec, const MoeWeights& weights, Block& scores);

  void route(const CpuBuffer& in, int rows, CpuRouting& routing);
  const std::vector<int64_t>& load() const { return load_; }

 private:
  void choose(float* scores, int32_t* experts, float* weights) const;

  Context& context_;
  MoeSpec spec_;
  CpuLinear gates_;  // an output per expert, then the shared expert's gate
  Block& scores_;
  std::vector<int64_t> load_;
};

}  // namespace sluice::cpu
