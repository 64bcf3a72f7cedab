// Attention with a running softmax, a page of keys at a time. Pages are packed as BF16
// matrices, so both products run on the matrix tiles.

#include <algorithm>
#include <limits>

#include "backend/cpu/kernels/entry_points.h"
#include "backend/cpu/kernels/panels.h"
#include "spec/step.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

static_assert(kPageTokens % kPanelWidth == 0);
constexpr int kPageVectors = kPageTokens / kLanes;
constexpr size_t kStepBytes = kPanelStepBytes<Bf16Format>;
constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr int kSegmentPages = kSegmentTokens / kPageTokens;

// A softmax over some of a row's keys. It is followed by the weighted sum of their values.
struct alignas(64) Partial {
  float* sums() { return reinterpret_cast<float*>(this + 1); }

  float peak;
  float total;
};

// The scratch has one of these per row. Then come a Partial for the present segment, a Partial for
// those before it, and the encoded query.
struct alignas(64) RowState {
  float scores[kPageTokens];
  std::byte probabilities[kPageTokens * sizeof(float)];  // encoded for Bf16Format
  float totals[kLanes];                                  // lanes that add up to the segment's total
};

size_t partial_bytes(int head_dim) {
  return sizeof(Partial) + sizeof(float) * round_up(head_dim, kPanelWidth);
}

size_t row_bytes(int head_dim) { return sizeof(RowState) + 3 * partial_bytes(head_dim); }

size_t page_bytes(int head_dim) {
  return sizeof(uint16_t) * kPageTokens * (round_up(head_dim, 2) + round_up(head_dim, kPanelWidth));
}

class TileAttention {
 public:
  explicit TileAttention(const AttentionTile& tile)
      : tile_(tile),
        dim_(tile.kv.head_dim),
        padded_dim_(round_up(dim_, kPanelWidth)),
        last_position_(tile.positions[tile.rows - 1]),
        partial_bytes_(partial_bytes(dim_)),
        row_bytes_(row_bytes(dim_)) {}

  void run_whole() {
    encode_queries();
    for (int row = 0; row < tile_.rows; ++row) clear(merged(row));
    for (int segment = 0; segment * kSegmentTokens <= last_position_; ++segment) {
      for (int row = run_segment(segment); row < tile_.rows; ++row)
        merge(running(row), merged(row));
    }
    for (int row = 0; row < tile_.rows; ++row) finish(row);
  }

  void run_segments(int first, int end) {
    encode_queries();
    for (int segment = first; segment < end; ++segment) {
      for (int row = run_segment(segment); row < tile_.rows; ++row)
        std::memcpy(&stored(segment, row), &running(row), partial_bytes_);
    }
  }

  void merge_stored() const {
    for (int row = 0; row < tile_.rows; ++row) {
      clear(merged(row));
      for (int segment = 0; segment * kSegmentTokens <= tile_.positions[row]; ++segment)
        merge(stored(segment, row), merged(row));
      finish(row);
    }
  }

 private:
  std::byte* after_state(int row, int partials) const {
    return tile_.scratch + row * row_bytes_ + sizeof(RowState) + partials * partial_bytes_;
  }
  RowState& state(int row) const {
    return *reinterpret_cast<RowState*>(tile_.scratch + row * row_bytes_);
  }
  Partial& running(int row) const { return *reinterpret_cast<Partial*>(after_state(row, 0)); }
  Partial& merged(int row) const { return *reinterpret_cast<Partial*>(after_state(row, 1)); }
  Partial& stored(int segment, int row) const {
    const size_t floats = (segment * tile_.rows + row) * partial_bytes_ / sizeof(float);
    return *reinterpret_cast<Partial*>(tile_.partials + floats);
  }
  const std::byte* page_at(int page) const {
    return tile_.kv.first_page + tile_.pages[page] * tile_.kv.page_stride;
  }

  // Copies `tokens` of the chosen blocks' keys and values into the form of one page.
  const std::byte* gather_page(int page, int tokens) const {
    std::byte* const out = tile_.scratch + kMaxAttentionRows * row_bytes_;
    const size_t values = tile_.kv.value_offset;
    if (tokens < kPageTokens) std::memset(out, 0, page_bytes(dim_));
    const int pairs = ceil_div(dim_, 2);
    const auto key_of = [&](int token) {
      return 4 * (token / kPanelWidth * kPanelWidth * pairs + token % kPanelWidth);
    };
    const auto copy_blocks = [&](int size) __attribute__((always_inline)) {
      for (int token = 0; token < tokens; token += size) {
        const int position = tile_.blocks[(page * kPageTokens + token) / size] * size;
        const std::byte* from = page_at(position / kPageTokens);
        const int source = position % kPageTokens;
        const std::byte* keys = from + key_of(source);
        for (int at = 0; at < 4 * kPanelWidth * pairs; at += 4 * kPanelWidth)
          std::memcpy(out + key_of(token) + at, keys + at, 4 * size);
        for (int first = 0; first < padded_dim_; first += kPanelWidth) {
          const size_t panel = values + 2 * kPageTokens * first;
          std::memcpy(out + panel + 2 * kPanelWidth * token,
                      from + panel + 2 * kPanelWidth * source, 2 * kPanelWidth * size);
        }
      }
    };
    // The usual size is copied without calls.
    tile_.block_tokens == 4 ? copy_blocks(4) : copy_blocks(tile_.block_tokens);
    return out;
  }

  void encode_queries() {
    for (int row = 0; row < tile_.rows; ++row) {
      std::byte* query = after_state(row, 2);
      for (int i = 0; i < dim_; i += kLanes)
        Bf16Format::store_inputs(load(tile_.queries[row] + i, dim_ - i), query, i);
      queries_[row] = query;
      probabilities_[row] = state(row).probabilities;
    }
  }

  void clear(Partial& partial) const {
    partial = {.peak = kLowest, .total = 0};
    for (int i = 0; i < padded_dim_; i += kLanes) store(Floats{}, partial.sums() + i);
  }

  // Returns the first row that sees any of its keys.
  int run_segment(int segment) const {
    int first_row = 0;
    while (tile_.positions[first_row] < segment * kSegmentTokens) ++first_row;
    const int first_in_segment = first_row;
    for (int row = first_row; row < tile_.rows; ++row) {
      clear(running(row));
      store(Floats{}, state(row).totals);
    }
    const int last_page = last_position_ / kPageTokens;
    const int end_page = std::min(last_page + 1, (segment + 1) * kSegmentPages);
    for (int page = segment * kSegmentPages; page < end_page; ++page) {
      while (tile_.positions[first_row] < page * kPageTokens) ++first_row;
      // Later tokens of the page would only add zeros.
      const int tokens = std::min(kPageTokens, last_position_ + 1 - page * kPageTokens);
      const bool is_sparse = tile_.blocks != nullptr;
      const std::byte* keys = is_sparse ? gather_page(page, tokens) : page_at(page);
      const std::byte* next_keys = is_sparse ? keys : page_at(std::min(page + 1, last_page));
      score(keys, next_keys, tokens, first_row);
      for (int row = first_row; row < tile_.rows; ++row)
        weigh(row, tile_.positions[row] + 1 - page * kPageTokens);
      add_values(keys + tile_.kv.value_offset, next_keys + tile_.kv.value_offset, tokens,
                 first_row);
    }
    for (int row = first_in_segment; row < tile_.rows; ++row)
      running(row).total = sum_lanes(load(state(row).totals));
    return first_in_segment;
  }

  void merge(Partial& part, Partial& into) const {
    const float peak = std::max(into.peak, part.peak);
    const Floats kept = exp(splat(into.peak - peak));
    const Floats added = exp(splat(part.peak - peak));
    into = {.peak = peak, .total = into.total * kept[0] + part.total * added[0]};
    for (int i = 0; i < padded_dim_; i += kLanes)
      store(mul_add(load(part.sums() + i), added, load(into.sums() + i) * kept), into.sums() + i);
  }

  void score(const std::byte* keys, const std::byte* next_keys, int tokens, int first_row) const {
    const int k_steps = ceil_div(dim_, Bf16Format::kGroup);
    for (int panel = 0; panel * kPanelWidth < tokens; ++panel) {
      const size_t offset = kStepBytes * k_steps * panel;
      multiply_panel<Bf16Format>({.weights = keys + offset,
                                  .k_steps = k_steps,
                                  .inputs = queries_ + first_row,
                                  .rows = tile_.rows - first_row,
                                  .sums = state(first_row).scores + panel * kPanelWidth,
                                  .sum_stride = row_bytes_ / sizeof(float),
                                  .upcoming = next_keys + offset});
    }
  }

  // Turns a row's scores for its first `visible` keys into probabilities under the new peak.
  void weigh(int row, int visible) const {
    RowState& page = state(row);
    Partial& segment = running(row);
    Floats scores[kPageVectors];
    Floats peaks = splat(segment.peak);
    SLUICE_UNROLL
    for (int v = 0; v < kPageVectors; ++v) {
      scores[v] = load(page.scores + v * kLanes) * tile_.score_scale;
      if (visible < kPageTokens)
        scores[v] = first_lanes(visible - v * kLanes) ? scores[v] : splat(kLowest);
      peaks = max(peaks, scores[v]);
    }
    const float peak = max_lane(peaks);

    Floats totals = load(page.totals);
    if (peak > segment.peak) {
      const Floats shrink = exp(splat(segment.peak - peak));
      totals *= shrink;
      float* out = segment.sums();
      for (int i = 0; i < padded_dim_; i += kLanes) store(load(out + i) * shrink, out + i);
      segment.peak = peak;
    }
    SLUICE_UNROLL
    for (Floats& score : scores) score -= peak;
    exp_in_place(scores);
    SLUICE_UNROLL
    for (int v = 0; v < kPageVectors; ++v) {
      totals += scores[v];
      Bf16Format::store_inputs(scores[v], page.probabilities, v * kLanes);
    }
    store(totals, page.totals);
  }

  void add_values(const std::byte* values, const std::byte* next_values, int tokens,
                  int first_row) const {
    for (int panel = 0; panel * kPanelWidth < dim_; ++panel) {
      const size_t offset = kStepBytes * (kPageTokens / Bf16Format::kGroup) * panel;
      multiply_panel<Bf16Format>({.weights = values + offset,
                                  .k_steps = ceil_div(tokens, Bf16Format::kGroup),
                                  .inputs = probabilities_ + first_row,
                                  .rows = tile_.rows - first_row,
                                  .sums = running(first_row).sums() + panel * kPanelWidth,
                                  .sum_stride = row_bytes_ / sizeof(float),
                                  .accumulate = true,
                                  .is_half_empty = dim_ - panel * kPanelWidth <= kPanelWidth / 2,
                                  .upcoming = next_values + offset});
    }
  }

  void finish(int row) const {
    const float inverse = 1 / merged(row).total;
    const float* gate = tile_.queries[row] + dim_;
    for (int i = 0; i < dim_; i += kLanes) {
      Floats out = load(merged(row).sums() + i) * inverse;
      if (tile_.gated) out *= sigmoid(load(gate + i, dim_ - i));
      store(out, tile_.outputs[row] + i, dim_ - i);
    }
  }

  const AttentionTile& tile_;
  int dim_;
  int padded_dim_;
  int last_position_;
  size_t partial_bytes_;
  size_t row_bytes_;
  const std::byte* queries_[kMaxAttentionRows] = {};
  const std::byte* probabilities_[kMaxAttentionRows] = {};
};

}  // namespace

size_t attention_scratch_bytes(int head_dim) {
  return kMaxAttentionRows * row_bytes(head_dim) + page_bytes(head_dim);
}

void attend(const AttentionTile& tile) { TileAttention(tile).run_whole(); }

size_t attention_partial_floats(int head_dim) { return partial_bytes(head_dim) / sizeof(float); }

void attend_segments(const AttentionTile& tile, int first, int end) {
  TileAttention(tile).run_segments(first, end);
}

void merge_segments(const AttentionTile& tile) { TileAttention(tile).merge_stored(); }

}  // namespace sluice::cpu::SLUICE_ISA
