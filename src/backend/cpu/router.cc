#include "backend/cpu/router.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace sluice::cpu {
namespace {

constexpr int kMaxScoredRows = 128;  // at once, so that their scores stay in cache

// A router has too few outputs for many threads, so its sums are cut up too. They are cut alike for
// any number of threads, which keeps their bits.
int splits_for(std::span<const Weight> gates) {
  constexpr int kSplits = 16;
  const bool are_plain = std::ranges::all_of(gates, [](const Weight& gate) {
    return !is_quantized(gate.stored) && gate.format == gate.stored && !gate.bias;
  });
  return are_plain ? std::gcd(kSplits, gates.front().cols) : 1;
}

std::vector<Weight> split_columns(std::vector<Weight> gates, int splits) {
  if (splits == 1) return gates;
  for (Weight& gate : gates) gate = gate.in_memory();  // each slice reads whole rows
  const int cols = gates.front().cols / splits;
  std::vector<Weight> parts;
  for (int split = 0; split < splits; ++split) {
    for (const Weight& gate : gates) parts.push_back(gate.slice_cols(split * cols, cols));
  }
  return parts;
}

}  // namespace

CpuRouter::CpuRouter(Context& context, const MoeSpec& spec, const MoeWeights& weights,
                     Block& scores)
    : context_(context),
      spec_(spec),
      splits_(splits_for(weights.gates())),
      gates_(context, split_columns(weights.gates(), splits_), splits_),
      scores_(scores),
      load_(spec.experts) {
  scores.reserve(sizeof(float) * kMaxScoredRows * gates_.outputs());
}

void CpuRouter::route(const CpuBuffer& in, int rows, CpuRouting& routing) {
  const size_t active_experts = spec_.active_experts();
  for (int first = 0; first < rows; first += kMaxScoredRows) {
    const int count = std::min(kMaxScoredRows, rows - first);
    gates_.apply(in.row(first), count, Epilogue::kStore, 1, scores_.data<float>());
    context_.for_each_row(count, [&](size_t row, int) {
      const size_t pair = (first + row) * active_experts;
      choose(scores_.data<float>() + row * gates_.outputs(), &routing.experts[pair],
             &routing.weights[pair]);
    });
  }
  for (size_t pair = 0; pair < rows * active_experts; ++pair) {
    const int32_t expert = routing.experts[pair];
    if (expert >= 0 && expert < spec_.experts) ++load_[expert];
  }
}

void CpuRouter::choose(float* scores, int32_t* experts, float* weights) const {
  const int outputs = gates_.outputs() / splits_;
  for (int split = 1; split < splits_; ++split)
    context_.kernels.add_scaled(scores + split * outputs, 1, outputs, scores);
  if (std::isnan(context_.kernels.finite_max(scores, outputs))) {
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
