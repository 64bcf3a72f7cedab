#include "backend/cpu/sampler.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "base/numbers.h"
#include "spec/partition.h"

namespace sluice::cpu {
namespace {

struct Candidate {
  float value;
  Token token;
};

constexpr auto kRanksBefore = [](const Candidate& a, const Candidate& b) {
  return a.value > b.value || (a.value == b.value && a.token < b.token);
};

// Cuts a row into blocks that depend only on its length, so that threads can share them without
// changing any sum.
class RowBlocks {
 public:
  static constexpr int kMaxBlocks = 256;

  RowBlocks(std::span<float> row, ThreadPool* pool)
      : row_(row),
        pool_(pool),
        size_(round_up(ceil_div(static_cast<int>(row.size()), kMaxBlocks), 64)) {}

  int count() const { return ceil_div(static_cast<int>(row_.size()), size_); }
  Token first(int block) const { return block * size_; }
  int size(int block) const {
    return std::min(size_, static_cast<int>(row_.size()) - first(block));
  }
  float* data(int block) const { return &row_[first(block)]; }

  // Sets results[block] = work(block).
  template <typename Result, typename Work>
  void map(Result* results, Work work) const {
    const int tasks = pool_ != nullptr ? std::min(pool_->size(), count()) : 1;
    const auto run = [&](int task, int) {
      const Range blocks = Range::part_of(count(), tasks, task);
      for (int block = blocks.first; block < blocks.end(); ++block) results[block] = work(block);
    };
    tasks > 1 ? pool_->run(tasks, run) : run(0, 0);
  }

  template <typename Work>
  double sum(Work work) const {
    std::array<double, kMaxBlocks> sums = {};
    map(sums.data(), work);
    return std::accumulate(sums.begin(), sums.end(), 0.0);
  }

 private:
  std::span<float> row_;
  ThreadPool* pool_;
  int size_;
};

using BlockPeaks = std::array<float, RowBlocks::kMaxBlocks>;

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

// `logits` start at the token `first`.
void forbid_all_but(std::span<const uint32_t> allowed, Token first, std::span<float> logits) {
  static constexpr auto kBits = [] {
    std::array<uint32_t, 32> bits{};
    for (size_t bit = 0; bit < bits.size(); ++bit) bits[bit] = uint32_t{1} << bit;
    return bits;
  }();
  // With the bits in a table, and not shifted, the inner loop is vectorised.
  for (size_t at = 0, word = first / 32; word < allowed.size() && at < logits.size();
       at += 32, ++word) {
    const std::span<float> rest = logits.subspan(at);
    for (size_t bit = 0; bit < std::min(kBits.size(), rest.size()); ++bit)
      rest[bit] += (allowed[word] & kBits[bit]) != 0 ? 0 : kForbidden;
  }
}

// The k best logits, in no order. The buffer is cut back to k whenever it holds 2k.
std::span<Candidate> best_of(const RowBlocks& logits, const BlockPeaks& peaks, int k,
                             Candidate* buffer) {
  float bar = -std::numeric_limits<float>::infinity();
  if (k <= logits.count()) {
    BlockPeaks ranked = peaks;
    std::nth_element(ranked.begin(), ranked.begin() + k - 1, ranked.begin() + logits.count(),
                     std::greater());
    bar = std::nextafter(ranked[k - 1], bar);
  }
  int count = 0;
  const auto cut = [&] {
    std::nth_element(buffer, buffer + k - 1, buffer + count, kRanksBefore);
    count = k;
    bar = buffer[k - 1].value;
  };
  for (int block = 0; block < logits.count(); ++block) {
    if (peaks[block] <= bar) continue;
    const float* values = logits.data(block);
    for (int i = 0, size = logits.size(block); i < size; ++i) {
      if (values[i] <= bar) continue;
      buffer[count++] = {values[i], logits.first(block) + i};
      if (count == 2 * k) cut();
    }
  }
  cut();
  return {buffer, static_cast<size_t>(k)};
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
Token draw_from_row(const Kernels& kernels, const RowBlocks& weights, Candidate edge, float draw) {
  const float above_edge = std::nextafter(edge.value, 2.0F);
  std::array<double, RowBlocks::kMaxBlocks + 1> before = {};
  weights.map(&before[1], [&](int block) {
    const int size = weights.size(block);
    const int split = std::clamp(edge.token + 1 - weights.first(block), 0, size);
    return kernels.sum_from(weights.data(block), split, edge.value) +
           kernels.sum_from(weights.data(block) + split, size - split, above_edge);
  });
  std::partial_sum(before.begin(), before.end(), before.begin());

  const double target = before.back() * draw;
  const auto after = std::upper_bound(before.begin(), before.begin() + weights.count(), target);
  const auto block = static_cast<int>(after - 1 - before.begin());
  const auto candidate_at = [&](size_t i) {
    return Candidate{weights.data(block)[i], weights.first(block) + static_cast<Token>(i)};
  };
  const double share = (target - after[-1]) / (after[0] - after[-1]);
  return draw_from(weights.size(block), candidate_at, edge, std::min(share, 1 - 1e-9));
}

// The candidates among which the edge of the nucleus lies. Takes the better ones off `mass`.
std::span<Candidate> near_edge(const Kernels& kernels, const RowBlocks& weights, float low,
                               double& mass, Candidate* buffer) {
  constexpr int kHalvings = 7;
  float high = 2;
  double better = 0;
  for (int round = 0; round < kHalvings; ++round) {
    const float middle = std::sqrt(low * high);
    const double sum = weights.sum([&](int block) {
      return kernels.sum_from(weights.data(block), weights.size(block), middle);
    });
    (sum >= mass ? low : high) = middle;
    if (sum < mass) better = sum;
  }
  mass -= better;

  // Each block gathers its own at its own place in the buffer.
  std::array<int, RowBlocks::kMaxBlocks> counts = {};
  weights.map(counts.data(), [&, low, high](int block) {
    const Token first = weights.first(block);
    const float* values = weights.data(block);
    int count = 0;
    for (int i = 0, size = weights.size(block); i < size; ++i) {
      buffer[first + count] = {values[i], first + i};
      count += static_cast<int>(values[i] >= low) & static_cast<int>(values[i] < high);
    }
    return count;
  });
  Candidate* end = buffer;
  for (int block = 0; block < weights.count(); end += counts[block++])
    std::memmove(end, buffer + weights.first(block), counts[block] * sizeof(Candidate));
  return {buffer, end};
}

}  // namespace

size_t sampler_scratch_bytes(int vocab_size) { return sizeof(Candidate) * vocab_size; }

Token sample(const Kernels& kernels, const SamplingMetadata& request, std::span<float> logits,
             std::byte* scratch, ThreadPool* pool) {
  const auto vocab_size = static_cast<int>(logits.size());
  if (request.has_penalties()) penalize(request, logits, reinterpret_cast<int32_t*>(scratch));
  for (const TokenBias& bias : request.biases) logits[bias.token] += bias.bias;

  const RowBlocks row(logits, pool);
  BlockPeaks peaks = {};
  row.map(peaks.data(), [&](int block) {
    forbid_all_but(request.allowed, row.first(block), std::span(row.data(block), row.size(block)));
    return kernels.finite_max(row.data(block), row.size(block));
  });
  const float peak = kernels.finite_max(peaks.data(), row.count());
  if (std::isnan(peak)) return kNoToken;
  if (request.temperature == 0) {
    const Token first = row.first(static_cast<int>(std::ranges::find(peaks, peak) - peaks.begin()));
    return static_cast<Token>(std::ranges::find(logits.subspan(first), peak) - logits.begin());
  }

  // A weight is a probability over the best token's, so min-p is a bar on the weights.
  const float sharpness = 1 / request.temperature;
  auto* buffer = reinterpret_cast<Candidate*>(scratch);
  Candidate edge = {request.min_p, vocab_size};
  const auto cut_to_nucleus = [&](std::span<Candidate> candidates, double mass) {
    if (candidates.empty()) return;
    edge = std::min(edge, edge_of_nucleus(candidates, mass), kRanksBefore);
  };

  if (request.top_k > 0 && request.top_k < vocab_size) {
    const std::span<Candidate> best = best_of(row, peaks, request.top_k, buffer);
    for (Candidate& candidate : best)
      candidate.value = std::exp((candidate.value - peak) * sharpness);
    if (request.top_p < 1) cut_to_nucleus(best, total_of(best) * request.top_p);
    std::ranges::sort(best, {}, &Candidate::token);
    return draw_from(
        best.size(), [&](size_t i) { return best[i]; }, edge, request.draw);
  }

  const auto total = static_cast<float>(row.sum([&](int block) {
    return kernels.exponentiate(row.data(block), row.size(block), peak, sharpness);
  }));
  if (request.top_p < 1) {
    // All the tokens under this bar together weigh less than what top-p leaves out.
    const float bar = std::min(1.0F, (1 - request.top_p) * total / static_cast<float>(vocab_size));
    double mass = double{total} * request.top_p;
    const std::span<Candidate> candidates = near_edge(kernels, row, bar, mass, buffer);
    cut_to_nucleus(candidates, mass);
  }
  return draw_from_row(kernels, row, edge, request.draw);
}

}  // namespace sluice::cpu
