// Causal attention with a running softmax, a page of keys at a time. Pages are packed as BF16
// matrices, so both products run on the matrix tiles.

#include <algorithm>
#include <limits>

#include "backend/cpu/kernels/entry_points.h"
#include "backend/cpu/kernels/tiles.h"
#include "spec/step.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

static_assert(kPageTokens % kPanelWidth == 0);
constexpr int kPageVectors = kPageTokens / kLanes;
constexpr size_t kStepBytes = kPanelStepBytes<Bf16Format>;
constexpr float kLowest = std::numeric_limits<float>::lowest();

// The scratch is one of these per row, each followed by its output sums and its encoded query.
struct alignas(64) RowState {
  float scores[kPageTokens];
  std::byte probabilities[kPageTokens * sizeof(float)];  // encoded for Bf16Format
  float totals[kLanes];                                  // lanes that add up to the denominator
  float peak;
};

size_t row_bytes(int head_dim) {
  return sizeof(RowState) + 2 * sizeof(float) * round_up(head_dim, kPanelWidth);
}

class TileAttention {
 public:
  explicit TileAttention(const AttentionTile& tile)
      : tile_(tile),
        dim_(tile.kv.head_dim),
        padded_dim_(round_up(dim_, kPanelWidth)),
        row_bytes_(row_bytes(dim_)) {}

  void run() {
    for (int row = 0; row < tile_.rows; ++row) start(row);
    const int last_page = tile_.positions[tile_.rows - 1] / kPageTokens;
    int first_row = 0;
    for (int page = 0; page <= last_page; ++page) {
      while (tile_.positions[first_row] < page * kPageTokens) ++first_row;
      const std::byte* keys = page_at(page);
      const std::byte* next_keys = page_at(std::min(page + 1, last_page));
      // Later tokens of the page would only add zeros.
      const int tokens =
          std::min(kPageTokens, tile_.positions[tile_.rows - 1] + 1 - page * kPageTokens);
      score(keys, next_keys, tokens, first_row);
      for (int row = first_row; row < tile_.rows; ++row) {
        weigh(row, tile_.positions[row] + 1 - page * kPageTokens);
      }
      add_values(keys + tile_.kv.value_offset, next_keys + tile_.kv.value_offset, tokens,
                 first_row);
    }
    for (int row = 0; row < tile_.rows; ++row) finish(row);
  }

 private:
  RowState& state(int row) const {
    return *reinterpret_cast<RowState*>(tile_.scratch + row * row_bytes_);
  }
  float* sums(int row) const { return reinterpret_cast<float*>(&state(row) + 1); }
  const std::byte* page_at(int page) const {
    return tile_.kv.first_page + tile_.pages[page] * tile_.kv.page_stride;
  }

  void start(int row) {
    auto* query = reinterpret_cast<std::byte*>(sums(row) + padded_dim_);
    for (int i = 0; i < dim_; i += kLanes) {
      Bf16Format::store_inputs(load(tile_.queries[row] + i, dim_ - i), query, i);
    }
    queries_[row] = query;
    probabilities_[row] = state(row).probabilities;
    state(row).peak = kLowest;
    store(Floats{}, state(row).totals);
    std::memset(sums(row), 0, padded_dim_ * sizeof(float));
  }

  void score(const std::byte* keys, const std::byte* next_keys, int tokens, int first_row) const {
    const int steps = ceil_div(dim_, Bf16Format::kGroup);
    for (int panel = 0; panel * kPanelWidth < tokens; ++panel) {
      const size_t offset = kStepBytes * steps * panel;
      multiply_panel<Bf16Format>({.weights = keys + offset,
                                  .steps = steps,
                                  .inputs = queries_ + first_row,
                                  .rows = tile_.rows - first_row,
                                  .sums = state(first_row).scores + panel * kPanelWidth,
                                  .sum_stride = row_bytes_ / sizeof(float),
                                  .upcoming = next_keys + offset});
    }
  }

  // Turns a row's scores for its first `visible` keys into probabilities under the new peak.
  void weigh(int row, int visible) const {
    RowState& running = state(row);
    Floats scores[kPageVectors];
    Floats peaks = splat(running.peak);
    SLUICE_UNROLL
    for (int v = 0; v < kPageVectors; ++v) {
      scores[v] = load(running.scores + v * kLanes) * tile_.score_scale;
      if (visible < kPageTokens)
        scores[v] = first_lanes(visible - v * kLanes) ? scores[v] : splat(kLowest);
      peaks = max(peaks, scores[v]);
    }
    const float peak = max_lane(peaks);

    Floats totals = load(running.totals);
    if (peak > running.peak) {
      const Floats shrink = exp(splat(running.peak - peak));
      totals *= shrink;
      float* out = sums(row);
      for (int i = 0; i < padded_dim_; i += kLanes) store(load(out + i) * shrink, out + i);
      running.peak = peak;
    }
    SLUICE_UNROLL
    for (int v = 0; v < kPageVectors; ++v) {
      const Floats probabilities = exp(scores[v] - peak);
      totals += probabilities;
      Bf16Format::store_inputs(probabilities, running.probabilities, v * kLanes);
    }
    store(totals, running.totals);
  }

  void add_values(const std::byte* values, const std::byte* next_values, int tokens,
                  int first_row) const {
    for (int panel = 0; panel * kPanelWidth < dim_; ++panel) {
      const size_t offset = kStepBytes * (kPageTokens / Bf16Format::kGroup) * panel;
      multiply_panel<Bf16Format>({.weights = values + offset,
                                  .steps = ceil_div(tokens, Bf16Format::kGroup),
                                  .inputs = probabilities_ + first_row,
                                  .rows = tile_.rows - first_row,
                                  .sums = sums(first_row) + panel * kPanelWidth,
                                  .sum_stride = row_bytes_ / sizeof(float),
                                  .accumulate = true,
                                  .upcoming = next_values + offset});
    }
  }

  void finish(int row) const {
    const float inverse = 1 / sum_lanes(load(state(row).totals));
    const float* gate = tile_.queries[row] + dim_;
    for (int i = 0; i < dim_; i += kLanes) {
      Floats out = load(sums(row) + i) * inverse;
      if (tile_.gated) out *= sigmoid(load(gate + i, dim_ - i));
      store(out, tile_.outputs[row] + i, dim_ - i);
    }
  }

  const AttentionTile& tile_;
  int dim_;
  int padded_dim_;
  size_t row_bytes_;
  const std::byte* queries_[kMaxAttentionRows] = {};
  const std::byte* probabilities_[kMaxAttentionRows] = {};
};

}  // namespace

size_t attention_scratch_bytes(int head_dim) { return kMaxAttentionRows * row_bytes(head_dim); }

void attend(const AttentionTile& tile) { TileAttention(tile).run(); }

}  // namespace sluice::cpu::SLUICE_ISA
