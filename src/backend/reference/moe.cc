#include "backend/reference/moe.h"

#include <algorithm>
#include <numeric>

namespace sluice::reference {

ReferenceRouter::ReferenceRouter(const MoeSpec& spec, const MoeWeights& weights)
    : spec_(spec), router_(weights.router), load_(spec.experts) {
  if (weights.shared_gate.present()) shared_gate_.emplace(weights.shared_gate);
}

std::vector<Choice> ReferenceRouter::route(Values x) {
  const Row logits = router_.times(x);
  if (!std::isfinite(dot(logits, logits))) return {};
  std::vector<int> ranked(spec_.experts);
  std::iota(ranked.begin(), ranked.end(), 0);
  std::ranges::stable_sort(ranked, [&](int a, int b) { return logits[a] > logits[b]; });

  const auto weight_of = [&](int rank) {
    return std::exp(double{logits[ranked[rank]]} - logits[ranked[0]]);
  };
  double total = 0;
  for (int rank = 0; rank < (spec_.renormalize ? spec_.top_k : spec_.experts); ++rank)
    total += weight_of(rank);
  std::vector<Choice> choices;
  for (int rank = 0; rank < spec_.top_k; ++rank) {
    choices.push_back({ranked[rank], static_cast<float>(weight_of(rank) / total)});
    ++load_[ranked[rank]];
  }
  if (shared_gate_)
    choices.push_back({spec_.experts, static_cast<float>(sigmoid(shared_gate_->times(x)[0]))});
  return choices;
}

ReferenceExperts::ReferenceExperts(const MoeWeights& weights)
    : experts_(weights.experts.begin(), weights.experts.end()), routed_(std::ssize(experts_)) {
  if (weights.shared.gate.present()) experts_.emplace_back(weights.shared);
}

Row ReferenceExperts::weighted_sum(Values x, const std::vector<Choice>& choices) const {
  Row sum(x.size(), choices.empty() ? NAN : 0);
  for (const Choice& choice : choices) {
    const Ffn& ffn = experts_[choice.expert];
    // A routed expert's input is rotated before it is rounded and sent.
    const auto project = [&](const Matrix& matrix) {
      return choice.expert < routed_ ? matrix.times_rotated(rounded_to_bf16(matrix.rotated(x)))
                                     : matrix.times(rounded_to_bf16(x));
    };
    const Row result = rounded_to_bf16(ffn.down.times(swiglu(project(ffn.gate), project(ffn.up))));
    for (size_t i = 0; i < sum.size(); ++i) sum[i] += choice.weight * result[i];
  }
  return sum;
}

}  // namespace sluice::reference
