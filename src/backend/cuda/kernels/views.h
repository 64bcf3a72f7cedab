#pragma once

// The layouts that the kernels and the host agree on. Views own nothing.

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>

#include "spec/step.h"

namespace sluice::cuda {

// Where kernels are launched.
struct Gpu {
  cudaStream_t stream = nullptr;
  int multiprocessors = 0;
  int shared_bytes = 0;  // the most dynamic shared memory that a block may ask for
  bool hopper = false;
  bool overlaps_launches = false;
};

// Tensor cores read tiles: rows of one 128-byte line each, in which row r keeps its 16-byte chunk c
// at place c ^ (r % 8). Weights and KV pages are stored so, and reach shared memory by plain copy.
inline constexpr int kLineBytes = 128;
inline constexpr int kChunkBytes = 16;
inline constexpr int kTileRows = 64;
inline constexpr int kTileBytes = kTileRows * kLineBytes;

constexpr int offset_in_tile(int row, int byte) {
  return row * kLineBytes + (byte ^ (row % 8 * kChunkBytes));
}

// A thread's sums are for tile rows r and r + 8. In this order those are neighbouring outputs.
constexpr int tile_row_of_output(int output) {
  return (output & (kTileRows - 16)) + output % 2 * 8 + output % 16 / 2;
}

// A packed weight matrix. A slab is the tiles of 64 outputs. Padding is zero.
struct MatrixView {
  const char* tiles = nullptr;    // [slabs, lines] tiles
  const float* scales = nullptr;  // [64 x slabs], ones for BF16
  const float* bias = nullptr;    // [64 x slabs], or null
  int outputs = 0;
  int lines = 0;
  int first_column = 0;  // of the result
  bool int8 = false;

  constexpr int slabs() const { return (outputs + kTileRows - 1) / kTileRows; }
};

// Every row of activations is padded to a multiple of this many values.
inline constexpr int kRowGranule = 128;

constexpr int padded_cols(int cols) { return (cols + kRowGranule - 1) / kRowGranule * kRowGranule; }

template <typename T>
struct Rows {
  T* data = nullptr;
  int cols = 0;

  constexpr int stride() const { return padded_cols(cols); }
  constexpr T* operator[](int64_t row) const { return data + row * stride(); }
};

using Bf16 = uint16_t;

// The input of matrices, in both forms that they take. The padding of `values` is zero.
struct EncodedRows {
  Rows<Bf16> values;
  Rows<int8_t> codes;  // `quantize_int8` of the values
  float* scales = nullptr;
};

struct RowInfo {
  Token token = 0;
  int32_t position = 0;
  int32_t rotary_time = 0;
  int32_t rotary_height = 0;
  int32_t rotary_width = 0;
  int32_t sequence = 0;
  int32_t hidden_row = 0;
};

struct SequenceInfo {
  int32_t first_row = 0;
  int32_t rows = 0;
  int32_t first_position = 0;
  int32_t stored_keys = 0;  // see Step
  int32_t read_slot = 0;    // -1: the state starts at zero
  int32_t first_page = 0;   // in `StepView::lists`
  int32_t first_write = 0;  // in `StepView::lists`: pairs of (row of the sequence, slot)
  int32_t writes = 0;
  int32_t first_chunk = 0;
  int32_t chunks = 0;  // none if it is short, or saves its state too often
  // Attention shares its pages among `splits` blocks, each of which leaves a result for every row.
  int32_t splits = 1;
  int32_t first_split = 0;
  int32_t first_split_row = 0;

  constexpr int last_key(int row) const {
    return stored_keys > 0 ? stored_keys - 1 : first_position + row;
  }
  constexpr int pages() const { return last_key(rows - 1) / kPageTokens + 1; }
  constexpr int pages_per_split() const { return (pages() + splits - 1) / splits; }
  constexpr int split_row(int split, int row) const { return first_split_row + split * rows + row; }
};

// About as many rows of a prompt as one block of attention takes.
inline constexpr int kAttentionTileRows = 16;
inline constexpr int kMaxAttentionSplits = 32;

// The most that rows x splits can add up to, over a step whose longest sequence has `longest` rows.
constexpr int max_split_rows(const Gpu& gpu, int rows, int longest) {
  return std::min(rows * kMaxAttentionSplits,
                  rows + gpu.multiprocessors * std::min(longest, kAttentionTileRows));
}

// The delta rule takes a long run of tokens this many at a time, and stops where a state is saved.
inline constexpr int kChunkTokens = 64;

struct ChunkInfo {
  int32_t sequence = 0;
  int32_t first_row = 0;
  int32_t rows = 0;
  int32_t write_slot = 0;  // for the state after it, or -1
};

constexpr bool is_chunked(int rows, int writes) { return rows >= writes * kChunkTokens; }
constexpr int max_chunks(int rows) { return 2 * (rows / kChunkTokens); }

// A Step on the device. It is complete before the step's first kernel starts.
struct StepView {
  int rows = 0;
  int max_rank_rows = 0;  // of any rank
  int outputs = 0;
  int sequences = 0;
  int chunked_sequences = 0;
  int chunks = 0;
  int max_splits = 0;  // bounds on the sums over its sequences, which follow from the counts above
  int max_split_rows = 0;
  const Token* last_tokens = nullptr;
  const RowInfo* row_info = nullptr;
  const int32_t* output_rows = nullptr;
  const SequenceInfo* sequence_info = nullptr;
  const ChunkInfo* chunk_info = nullptr;
  const int32_t* lists = nullptr;
};

}  // namespace sluice::cuda
