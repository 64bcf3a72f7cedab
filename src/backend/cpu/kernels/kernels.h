#pragma once

// The CPU kernels: single-threaded pieces of work on raw memory. The sources in this folder are
// compiled once per instruction set, and each build fills one `Kernels` table.
//
// Every kernel gives a row the same bits whatever other rows come with it: lanes run across
// outputs, sums run along the input in one order, and tails use the full vectors' arithmetic.

#include <cstddef>
#include <cstdint>

#include "base/dtype.h"
#include "base/scaling.h"
#include "spec/dispatch.h"
#include "spec/model_spec.h"

namespace sluice::cpu {

// The bytes of one output that stand together in a panel.
constexpr int unit_bytes(DType format) {
  return format == DType::kF16 || format == DType::kFp8 ? 2 : 4;
}

// Formats with the same form take the same encoded rows.
constexpr DType input_form(DType format) {
  return format == DType::kFp8 ? DType::kBf16 : format == DType::kF16 ? DType::kF32 : format;
}

// Quantised panels, but for INT8's, are cut into spans of inputs. A span is each of its group's
// scales for every output, unless there is one for a whole row, and then its codes. The last span
// is padded only to a multiple of kScaleBlock.
constexpr bool has_spans(DType format) { return is_quantized(format) && format != DType::kInt8; }
constexpr int span_cols(const Scaling& scaling) { return scaling.group > 0 ? scaling.group : 128; }
constexpr int span_scale_bytes(const Scaling& scaling) {
  return scaling.group > 0 ? scaling.bytes_per_group() : 0;
}

// A matrix cut into panels of `Kernels::panel_width` outputs. A panel is [units, outputs, unit],
// padded with zeros. INT8 weights have `Kernels::int8_offset` added.
struct PackedMatrix {
  DType format = DType::kBf16;
  Scaling scaling;
  int rotation = 0;  // as in Weight; the caller rotates the inputs
  int rows = 0;      // outputs
  int cols = 0;      // inputs
  int panels = 0;
  // Each split of the inputs is summed by itself, and they are added in order. So any thread can
  // compute any of them, to the same bits. A split is whole spans, and a multiple of kScaleBlock.
  int split_cols = 0;
  int splits = 0;
  size_t panel_bytes = 0;
  std::byte** data = nullptr;  // [panels]; those of one NUMA node are adjacent
  // Per output, padded to whole panels.
  float* scales = nullptr;  // only if quantised, with one scale for each row
  float* bias = nullptr;
};

// What becomes of y = scale * (W x + bias).
enum class Epilogue {
  kStore,      // float out = y
  kAdd,        // float out += y
  kSwiglu,     // float out = silu(out) * y
  kStoreBf16,  // BF16 out = y
};

inline constexpr int kMaxGemmRows = 192;
inline constexpr int kMaxPanelWidth = 64;

struct Gemm {
  const PackedMatrix* matrix = nullptr;
  int first_panel = 0;
  int end_panel = 0;
  int rows = 0;                              // at most kMaxGemmRows
  const std::byte* const* inputs = nullptr;  // [rows], each from `Kernels::encode`
  void* const* outputs = nullptr;            // [rows], each the place of the matrix's output 0
  Epilogue epilogue = Epilogue::kStore;
  float scale = 1;
  const void* next = nullptr;  // what the caller will read next, if not what follows in memory
  float* partials = nullptr;   // [panels, splits, rows, `Kernels::panel_width`]
};

inline constexpr int kMaxAttentionRows = 96;
// Each segment of keys gets a softmax of its own, and they are merged in order. So any thread can
// compute any of them, to the same bits.
inline constexpr int kSegmentTokens = 256;

// One KV head of one layer. A page's keys, then its values, are packed as BF16 matrices:
// keys with a token per output, values with a token per input.
struct KvHead {
  std::byte* first_page = nullptr;
  size_t page_stride = 0;
  size_t value_offset = 0;
  int head_dim = 0;
};

// Query rows of one sequence that read one KV head.
struct AttentionTile {
  KvHead kv;
  const int32_t* pages = nullptr;
  int rows = 0;                           // at most kMaxAttentionRows
  const float* const* queries = nullptr;  // [rows], each followed by its gate if `gated`
  const int32_t* positions = nullptr;     // [rows], ascending
  float* const* outputs = nullptr;        // [rows]
  float score_scale = 1;
  bool gated = false;
  std::byte* scratch = nullptr;  // `Kernels::attention_scratch_bytes`
  float* partials = nullptr;     // [segments, rows, `Kernels::attention_partial_floats`]
  // For sparse attention: the blocks that the rows see. `positions` count only their tokens.
  const int32_t* blocks = nullptr;
  int block_tokens = 0;
};

// A page of the indexer's keys is BF16 [groups of this many blocks, pairs of dimensions, blocks,
// 2].
inline constexpr int kIndexerGroupBlocks = 16;

// One token's queries against the blocks of some pages.
struct BlockScoring {
  const IndexerSpec* spec = nullptr;
  const std::byte* first_page = nullptr;
  size_t page_stride = 0;
  const int32_t* pages = nullptr;
  int page_count = 0;
  const float* queries = nullptr;  // [heads, head_dim], and a finite value after them
  float* scores = nullptr;         // [page_count, blocks of a page]
};

struct DeltaLayer {
  DeltaSpec spec;
  const float* conv = nullptr;   // [width, channels]
  const float* rates = nullptr;  // [value_heads]: -exp(A_log)
  const float* dt_bias = nullptr;
  const float* norm = nullptr;
};

inline constexpr int kDeltaBlockTokens = 32;

// Consecutive tokens of one sequence through one key head and its value heads.
struct DeltaRun {
  const DeltaLayer* layer = nullptr;
  int key_head = 0;
  int tokens = 0;
  const float* projected = nullptr;  // [tokens, projected_width]
  float* out = nullptr;              // [tokens, output_width]
  float* state = nullptr;            // `Kernels::delta_state_floats`; all zero at the start
  float* mixed = nullptr;            // [kDeltaBlockTokens, `Kernels::delta_channels`]
};

struct Kernels {
  int panel_width;
  int int8_offset;       // 128 or 0
  bool needs_even_rows;  // whether a Gemm's inputs must be equally far apart

  // A row of activations, in the form that `gemm` takes for weights of `format`.
  size_t (*encoded_bytes)(DType format, int cols);
  void (*encode)(DType format, const float* row, int cols, std::byte* encoded);
  void (*gemm)(const Gemm& gemm);
  // The same in two stages, through `partials`.
  void (*sum_splits)(const Gemm& gemm, int first, int end);
  void (*merge_splits)(const Gemm& gemm);

  // Rounds a row to BF16 and then to `wire_row_bytes`, at any alignment. What is not finite stays
  // so.
  void (*to_wire)(WireFormat format, const float* row, int cols, std::byte* wire);
  void (*from_wire)(WireFormat format, const std::byte* wire, int cols, float* row);
  // The bytes that `encode` gives for a format that `takes_int8_rows`, from an INT8 wire row's own
  // codes and scale.
  void (*encode_int8_wire)(DType format, const std::byte* wire, int cols, std::byte* encoded);

  void (*rms_norm)(const float* row, const float* weight, int cols, float eps, float* out);
  void (*layer_norm)(const float* row, const float* weight, const float* bias, int cols, float eps,
                     float* out);
  void (*gelu_tanh)(const float* row, int cols, float* out);
  void (*swiglu)(const float* gate, const float* up, int cols, float* out);
  // out = sigmoid(gate) * row, or with `adds`, out += that.
  void (*sigmoid_gate)(const float* gate, const float* row, int cols, bool adds, float* out);
  void (*add_scaled)(const float* row, float scale, int cols, float* out);
  float (*dot)(const float* one, const float* other, int cols);
  // out += silu(the sum of taps[t] * inputs[t]), `taps` being [count, cols]. A null input is zero.
  void (*add_convolution)(const float* const* inputs, const float* taps, int count, int cols,
                          float* out);
  void (*round_to_bf16)(const float* row, int cols, float* out);
  // residual += scale * the sum of weights[k] * rows[k], rows being BF16 [active_experts, cols].
  void (*combine)(const uint16_t* rows, const float* weights, int active_experts, int cols,
                  float scale, float* residual);
  // The largest value, or NaN if any is not finite.
  float (*finite_max)(const float* row, int cols);
  // row = exp((row - peak) * scale); returns the sum.
  float (*exponentiate)(float* row, int cols, float peak, float scale);
  // Of the values that are at least `bar`.
  double (*sum_from)(const float* row, int cols, float bar);

  size_t (*attention_scratch_bytes)(int head_dim);
  void (*attend)(const AttentionTile& tile);
  // The same in two stages, through `partials`.
  size_t (*attention_partial_floats)(int head_dim);
  void (*attend_segments)(const AttentionTile& tile, int first, int end);
  void (*merge_segments)(const AttentionTile& tile);
  // The sum over the heads of max(0, query . key).
  void (*score_blocks)(const BlockScoring& scoring);
  // The indices of the `wanted` best of those scores, ascending. Ties go to the lower index.
  void (*choose_blocks)(const float* scores, int count, int wanted, int32_t* chosen);

  size_t (*delta_state_floats)(const DeltaSpec& spec);
  void (*copy_delta_state)(const float* from, size_t floats, float* to);  // past the caches
  int (*delta_channels)(const DeltaSpec& spec);
  void (*gated_delta)(const DeltaRun& run);
  // The same in three stages, of blocks of tokens or strips of the state. `mixed` has every token.
  int (*delta_strips)(const DeltaSpec& spec);
  void (*delta_mix)(const DeltaRun& run, int block);
  void (*delta_recur)(const DeltaRun& run, int strip);
  void (*delta_finish)(const DeltaRun& run, int block);  // block 0 completes the state

  // Probes of the machine's limits. The first returns a checksum; the second, the ops that it did.
  int32_t (*read_memory)(const std::byte* data, size_t bytes, int ways);
  double (*spin_arithmetic)(DType format, int rounds);
};

}  // namespace sluice::cpu
