#include "backend/cpu/router.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace sluice::cpu {
namespace {

// A router has too few outputs for many threads, so they share its sums.
constexpr int kRouterSplits = 16;

}  // namespace

CpuRouter::CpuRouter(Context& context, const MoeSpec& spec, const MoeWeights& weights,
                     Block& scores)
    : context_(context),
      spec_(spec),
      gates_(context, weights.gates(), ceil_div(weights.router.cols, kRouterSplits)),
      scores_(scores),
      load_(spec.experts) {
  scores.reserve(sizeof(float) * context.limits.max_batched_tokens * gates_.outputs());
}

void CpuRouter::route(const CpuBuffer& in, int rows, CpuRouting& routing) {
  const size_t active_experts = spec_.active_experts();
  gates_.apply(in.row(0), rows, Epilogue::kStore, 1, scores_.data<float>());
  context_.for_each_row(rows, [&](size_t row, int) {
    choose(scores_.data<float>() + row * gates_.outputs(), &routing.experts[row * active_experts],
           &routing.weights[row * active_experts]);
  });
  for (size_t pair = 0; pair < rows * active_experts; ++pair) {
    const int32_t expert = routing.experts[pair];
    if (expert >= 0 && expert < spec_.experts) ++load_[expert];
  }
}

void CpuRouter::choose(float* scores, int32_t* experts, float* weights) const {
  if (std::isnan(context_.kernels.finite_max(scores, gates_.outputs()))) {
    std::fill_n(experts, spec_.active_experts(), -1);
    std::fill_n(weights, spec_.active_experts(), NAN);
    return;
  }
  // An insertion sort of the best so far; most scores are turned away by one comparison.
  const int top_k = spec_.top_k;
  for (int expert = 0; expert < spec_.experts; ++expert) {
    const float score = scores[expert];
    if (expert >= top_k && score <= scores[experts[top_k - 1]]) continue;
    int k = std::min(expert, top_k - 1);
    for (; k > 0 && score > scores[experts[k - 1]]; --k) experts[k] = experts[k - 1];
    experts[k] = expert;
  }

  float total = context_.kernels.exponentiate(scores, spec_.experts, scores[experts[0]], 1);
  for (int k = 0; k < top_k; ++k) weights[k] = scores[experts[k]];
  if (spec_.renormalize) total = std::accumulate(weights, weights + top_k, 0.0F);
  for (int k = 0; k < top_k; ++k) weights[k] /= total;
  if (spec_.shared_width > 0) {
    experts[top_k] = spec_.experts;
    weights[top_k] = 1 / (1 + std::exp(-scores[spec_.experts]));
  }
}

}  // namespace sluice::cpu
