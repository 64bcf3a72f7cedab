#include "backend/cpu/sampler.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "base/numbers.h"

namespace sluice::cpu {
namespace {

struct Candidate {
  float value;
  Token token;
};

constexpr auto kRanksBefore = [](const Candidate& a, const Candidate& b) {
  return a.value > b.value || (a.value == b.value && a.token < b.token);
};

double total_of(std::span<const Candidate> candidates) {
  double total = 0;
  for (const Candidate& candidate : candidates) total += candidate.value;
  return total;
}

void penalize(const SamplingMetadata& request, std::span<float> logits, int32_t* counts) {
  constexpr int32_t kDone = -1;
  for (const Token token : request.history) counts[token] = 0;
  for (const Token token : request.history.subspan(request.prompt_length)) ++counts[token];
  for (const Token token : request.history) {
    if (counts[token] == kDone) continue;
    float& logit = logits[token];
    logit = logit > 0 ? logit / request.repetition_penalty : logit * request.repetition_penalty;
    if (counts[token] > 0) {
      logit -=
          request.presence_penalty + request.frequency_penalty * static_cast<float>(counts[token]);
    }
    counts[token] = kDone;
  }
}

void forbid_all_but(std::span<const uint32_t> allowed, std::span<float> logits) {
  static constexpr auto kBits = [] {
    std::array<uint32_t, 32> bits{};
    for (size_t bit = 0; bit < bits.size(); ++bit) bits[bit] = uint32_t{1} << bit;
    return bits;
  }();
  // With the bits in a table, and not shifted, the inner loop is vectorised.
  for (size_t word = 0; word < allowed.size(); ++word) {
    const std::span<float> rest = logits.subspan(32 * word);
    for (size_t bit = 0; bit < std::min(kBits.size(), rest.size()); ++bit)
      rest[bit] += (allowed[word] & kBits[bit]) != 0 ? 0 : kForbidden;
  }
}

// The k best logits, in no order. The buffer is cut back to k whenever it holds 2k.
std::span<Candidate> best_of(std::span<const float> logits, size_t k, Candidate* buffer) {
  size_t count = 0;
  float bar = -std::numeric_limits<float>::infinity();
  const auto cut = [&] {
    std::nth_element(buffer, buffer + k - 1, buffer + count, kRanksBefore);
    count = k;
    bar = buffer[k - 1].value;
  };
  for (size_t token = 0; token < logits.size(); ++token) {
    if (logits[token] <= bar) continue;
    buffer[count++] = {logits[token], static_cast<Token>(token)};
    if (count == 2 * k) cut();
  }
  cut();
  return {buffer, k};
}

// The worst of the fewest best candidates whose weights reach `mass`. Reorders them.
Candidate edge_of_nucleus(std::span<Candidate> candidates, double mass) {
  while (candidates.size() > 1) {
    const size_t half = candidates.size() / 2;
    std::ranges::nth_element(candidates, candidates.begin() + static_cast<ptrdiff_t>(half),
                             kRanksBefore);
    const double better = total_of(candidates.first(half));
    if (better >= mass) {
      candidates = candidates.first(half);
    } else {
      mass -= better;
      candidates = candidates.subspan(half);
    }
  }
  return candidates.front();
}

// Draws from `count` weights in order, those that rank after `edge` counting as zero.
template <typename CandidateAt>
Token draw_from(size_t count, CandidateAt candidate_at, Candidate edge, double draw) {
  const auto weight_at = [&](size_t i) {
    const Candidate candidate = candidate_at(i);
    return kRanksBefore(edge, candidate) ? 0 : candidate.value;
  };
  double total = 0;
  for (size_t i = 0; i < count; ++i) total += weight_at(i);
  const double target = total * draw;
  size_t chosen = 0;
  for (double covered = weight_at(0); covered <= target && chosen + 1 < count;)
    covered += weight_at(++chosen);
  return candidate_at(chosen).token;
}

// The same over a whole row, which the kernels narrow down to one block.
Token draw_from_row(const Kernels& kernels, std::span<const float> weights, Candidate edge,
                    float draw) {
  constexpr int kBlocks = 256;
  const auto size = static_cast<int>(weights.size());
  const int block_size = round_up(ceil_div(size, kBlocks), 64);
  const float above_edge = std::nextafter(edge.value, 2.0F);
  const auto kept_between = [&](int first, int end) {
    const int split = std::clamp(edge.token + 1, first, end);
    return kernels.sum_from(weights.data() + first, split - first, edge.value) +
           kernels.sum_from(weights.data() + split, end - split, above_edge);
  };
  std::array<double, kBlocks + 1> before = {};
  const int blocks = ceil_div(size, block_size);
  for (int block = 0; block < blocks; ++block) {
    before[block + 1] =
        before[block] + kept_between(block * block_size, std::min(size, (block + 1) * block_size));
  }

  const double target = before[blocks] * draw;
  const auto after = std::upper_bound(before.begin(), before.begin() + blocks, target);
  const int first = static_cast<int>(after - 1 - before.begin()) * block_size;
  const auto candidate_at = [&](size_t i) {
    return Candidate{weights[first + i], first + static_cast<Token>(i)};
  };
  const double share = (target - after[-1]) / (after[0] - after[-1]);
  return draw_from(std::min(block_size, size - first), candidate_at, edge,
                   std::min(share, 1 - 1e-9));
}

// The candidates among which the edge of the nucleus lies. Takes the better ones off `mass`.
std::span<Candidate> near_edge(const Kernels& kernels, std::span<const float> weights, float low,
                               double& mass, Candidate* buffer) {
  constexpr int kHalvings = 7;
  float high = 2;
  double better = 0;
  for (int round = 0; round < kHalvings; ++round) {
    const float middle = std::sqrt(low * high);
    const double sum = kernels.sum_from(weights.data(), static_cast<int>(weights.size()), middle);
    (sum >= mass ? low : high) = middle;
    if (sum < mass) better = sum;
  }
  size_t count = 0;
  for (Token token = 0; token < std::ssize(weights); ++token) {
    buffer[count] = {weights[token], token};
    count +=
        static_cast<size_t>(weights[token] >= low) & static_cast<size_t>(weights[token] < high);
  }
  mass -= better;
  return {buffer, count};
}

}  // namespace

size_t sampler_scratch_bytes(int vocab_size) { return sizeof(Candidate) * vocab_size; }

Token sample(const Kernels& kernels, const SamplingMetadata& request, std::span<float> logits,
             std::byte* scratch) {
  const auto vocab_size = static_cast<int>(logits.size());
  if (request.has_penalties()) penalize(request, logits, reinterpret_cast<int32_t*>(scratch));
  for (const TokenBias& bias : request.biases) logits[bias.token] += bias.bias;
  forbid_all_but(request.allowed, logits);
  const float peak = kernels.finite_max(logits.data(), vocab_size);
  if (std::isnan(peak)) return kNoToken;
  if (request.temperature == 0)
    return static_cast<Token>(std::ranges::find(logits, peak) - logits.begin());

  // A weight is a probability over the best token's, so min-p is a bar on the weights.
  const float sharpness = 1 / request.temperature;
  auto* buffer = reinterpret_cast<Candidate*>(scratch);
  Candidate edge = {request.min_p, vocab_size};
  const auto cut_to_nucleus = [&](std::span<Candidate> candidates, double mass) {
    if (candidates.empty()) return;
    edge = std::min(edge, edge_of_nucleus(candidates, mass), kRanksBefore);
  };

  if (request.top_k > 0 && request.top_k < vocab_size) {
    const std::span<Candidate> best = best_of(logits, request.top_k, buffer);
    for (Candidate& candidate : best)
      candidate.value = std::exp((candidate.value - peak) * sharpness);
    if (request.top_p < 1) cut_to_nucleus(best, total_of(best) * request.top_p);
    std::ranges::sort(best, {}, &Candidate::token);
    return draw_from(
        best.size(), [&](size_t i) { return best[i]; }, edge, request.draw);
  }

  const float total = kernels.exponentiate(logits.data(), vocab_size, peak, sharpness);
  if (request.top_p < 1) {
    // All the tokens under this bar together weigh less than what top-p leaves out.
    const float bar = std::min(1.0F, (1 - request.top_p) * total / static_cast<float>(vocab_size));
    double mass = double{total} * request.top_p;
    const std::span<Candidate> candidates = near_edge(kernels, logits, bar, mass, buffer);
    cut_to_nucleus(candidates, mass);
  }
  return draw_from_row(kernels, logits, edge, request.draw);
}

}  // namespace sluice::cpu
