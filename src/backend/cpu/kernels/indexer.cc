// The indexer of sparse attention: scoring blocks of keys, and choosing the best.

#include <algorithm>

#include "backend/cpu/kernels/entry_points.h"
#include "backend/cpu/kernels/simd.h"
#include "spec/step.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

constexpr int kGroupVectors = kIndexerGroupBlocks / kLanes;
constexpr int kHeadsAtOnce = 4;
constexpr size_t kPairBytes = 2 * sizeof(uint16_t) * kIndexerGroupBlocks;

// Adds the scores of some heads from `first_head` on, and prefetches as many keys again.
SLUICE_INLINE void add_head_scores(const BlockScoring& scoring, int first_head,
                                   const std::byte* keys, const std::byte* upcoming,
                                   Floats (&scores)[kGroupVectors]) {
  const IndexerSpec& spec = *scoring.spec;
  const float* queries[kHeadsAtOnce];
  for (int head = 0; head < kHeadsAtOnce; ++head)
    queries[head] = scoring.queries + std::min(first_head + head, spec.heads - 1) * spec.head_dim;
  Floats sums[kHeadsAtOnce][kGroupVectors] = {};
  for (int i = 0; i < spec.head_dim; i += 2, keys += kPairBytes, upcoming += kPairBytes) {
    __builtin_prefetch(upcoming);
    SLUICE_UNROLL
    for (int v = 0; v < kGroupVectors; ++v) {
      const auto pairs = load<Words>(keys + v * kVectorBytes);
      const auto even = bits_as<Floats>(pairs << 16);
      const auto odd = bits_as<Floats>(pairs & 0xFFFF0000);
      SLUICE_UNROLL
      for (int head = 0; head < kHeadsAtOnce; ++head) {
        sums[head][v] = mul_add(even, splat(queries[head][i]), sums[head][v]);
        sums[head][v] = mul_add(odd, splat(queries[head][i + 1]), sums[head][v]);
      }
    }
  }
  SLUICE_UNROLL
  for (int head = 0; head < kHeadsAtOnce; ++head) {
    if (first_head + head >= spec.heads) break;
    SLUICE_UNROLL
    for (int v = 0; v < kGroupVectors; ++v) scores[v] += max(Floats{}, sums[head][v]);
  }
}

// Scores are not negative, so their bits are in the same order as they are, with NaN above all.
int count_from(const float* scores, int count, uint32_t lowest) {
  Ints found{};
  for (int i = 0; i < count; i += kLanes)
    found -= load<Ints>(scores + i, count - i) >= static_cast<int32_t>(lowest);
  return sum_lanes(found);
}

}  // namespace

void score_blocks(const BlockScoring& scoring) {
  const int page_blocks = kPageTokens / scoring.spec->compress_ratio;
  const size_t group_bytes = kPairBytes * ceil_div(scoring.spec->head_dim, 2);
  for (int page = 0; page < scoring.page_count; ++page) {
    const auto keys_of = [&](int index) {
      return scoring.first_page +
             scoring.pages[std::min(index, scoring.page_count - 1)] * scoring.page_stride;
    };
    for (int first = 0; first < page_blocks; first += kIndexerGroupBlocks) {
      const size_t offset = first / kIndexerGroupBlocks * group_bytes;
      Floats scores[kGroupVectors] = {};
      for (int head = 0; head < scoring.spec->heads; head += kHeadsAtOnce)
        add_head_scores(scoring, head, keys_of(page) + offset, keys_of(page + 1) + offset, scores);
      for (int v = 0, block = first; v < kGroupVectors; ++v, block += kLanes) {
        store(bits_as<Ints>(scores[v]) & INT32_MAX, scoring.scores + page * page_blocks + block,
              page_blocks - block);
      }
    }
  }
}

// Finds the lowest score to be chosen, a bit at a time.
void choose_blocks(const float* scores, int count, int wanted, int32_t* chosen) {
  uint32_t threshold = 0;
  int above = 0;  // the scores that are chosen whatever the ties
  for (uint32_t bit = 1U << 30; bit > 0 && above < wanted; bit /= 2) {
    const int found = count_from(scores, count, threshold | bit);
    if (found >= wanted) threshold |= bit;
    if (found <= wanted) above = found;
  }
  int ties = above == wanted ? wanted : wanted - above;
  for (int index = 0; index < count; ++index) {
    const auto bits = bits_as<uint32_t>(scores[index]);
    if (bits > threshold || (bits == threshold && ties-- > 0)) *chosen++ = index;
  }
}

}  // namespace sluice::cpu::SLUICE_ISA
