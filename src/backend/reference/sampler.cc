#include "backend/reference/sampler.h"

#include <algorithm>
#include <numeric>
#include <set>

namespace sluice::reference {

Token sample(const SamplingMetadata& request, Row logits) {
  const auto output = request.history.subspan(request.history.empty() ? 0 : request.prompt_length);
  for (const Token token : std::set(request.history.begin(), request.history.end())) {
    float& logit = logits[token];
    logit = logit > 0 ? logit / request.repetition_penalty : logit * request.repetition_penalty;
    const auto count = static_cast<float>(std::ranges::count(output, token));
    if (count > 0) logit -= request.presence_penalty + request.frequency_penalty * count;
  }
  for (const TokenBias& bias : request.biases) logits[bias.token] += bias.bias;
  for (size_t token = 0; token < logits.size() && !request.allowed.empty(); ++token) {
    if ((request.allowed[token / 32] >> token % 32 & 1) == 0) logits[token] += kForbidden;
  }
  if (!std::isfinite(dot(logits, logits))) return kNoToken;

  std::vector<Token> kept(logits.size());
  std::iota(kept.begin(), kept.end(), 0);
  std::ranges::stable_sort(kept, [&](Token a, Token b) { return logits[a] > logits[b]; });
  const Token best = kept.front();
  if (request.temperature == 0) return best;

  const auto weight_of = [&](Token token) {
    return std::exp((double{logits[token]} - logits[best]) / request.temperature);
  };
  const auto kept_weight = [&] {
    double total = 0;
    for (const Token token : kept) total += weight_of(token);
    return total;
  };
  // How many of the kept tokens, from the front, it takes to pass this share of their weight.
  const auto count_to_pass = [&](double share) {
    size_t count = 0;
    for (double left = share * kept_weight(); left >= 0 && count < kept.size();)
      left -= weight_of(kept[count++]);
    return count;
  };
  if (request.top_k > 0) kept.resize(std::min<size_t>(kept.size(), request.top_k));
  if (request.top_p < 1)
    kept.resize(count_to_pass(request.top_p * (1 - 1e-12)));  // reaching it is enough
  std::erase_if(kept, [&](Token token) { return weight_of(token) < request.min_p; });
  std::ranges::sort(kept);
  return kept[count_to_pass(request.draw) - 1];
}

}  // namespace sluice::reference
