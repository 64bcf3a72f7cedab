#pragma once

#include "backend/cuda/kernels/views.h"

namespace sluice::cuda {

inline constexpr int kDeltaKeyDim = 128;   // shorter keys are padded to this
inline constexpr int kDeltaConvWidth = 4;  // narrower convolutions get leading taps of zero

struct Tile {
  char bytes[kTileBytes];
};

// One chunk of one key head, normalised, in F16. Tokens past the chunk's end are zero.
struct KeyTiles {
  Tile queries[2];      // [64 tokens, 64 dims]
  Tile keys[2];         // likewise
  Tile keys_by_dim[2];  // [64 dims, 64 tokens]
};

// How the tokens of one chunk and value head act on each other. See delta_chunks.cu.
struct ChunkMixing {
  Tile solver;
  Tile attention;
  float decay_so_far[kChunkTokens];   // of the state that the chunk starts from, at each token
  float decay_to_come[kChunkTokens];  // from each token to the chunk's end
  char padding[512];                  // tiles in shared memory start at multiples of 1024
};

// One layer, for one step. See DeltaSpec for the settings.
struct DeltaView {
  int key_heads = 0;
  int value_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  float norm_eps = 0;
  const float* taps = nullptr;     // [channels, kDeltaConvWidth]
  const float* rates = nullptr;    // [value_heads]: exp(A_log)
  const float* dt_bias = nullptr;  // [value_heads]
  const float* norm = nullptr;     // [padded_value_dim]

  Bf16* conv_states = nullptr;  // [slots, kDeltaConvWidth - 1, channels], the oldest first
  float* states = nullptr;      // [slots, value_heads, padded_value_dim, kDeltaKeyDim]

  // [rows, value_heads, padded_value_dim]: the results, and before that the values of...
  float* values = nullptr;
  // ...sequences that go token by token.
  float* queries_and_keys = nullptr;  // [rows, key_heads, q | k, kDeltaKeyDim], normalised
  float* gates = nullptr;             // [rows, value_heads, decay | beta | two unused]

  // Sequences that go chunk by chunk.
  KeyTiles* key_tiles = nullptr;  // [chunks, key_heads]
  ChunkMixing* mixing = nullptr;  // [chunks, value_heads]
  Tile* value_tiles = nullptr;    // [chunks, 64 columns at a time] of [columns, tokens]

  constexpr int key_width() const { return key_heads * key_dim; }
  constexpr int output_width() const { return value_heads * value_dim; }
  constexpr int channels() const { return 2 * key_width() + output_width(); }
  constexpr int padded_value_dim() const {
    return (value_dim + kTileRows - 1) / kTileRows * kTileRows;
  }
  constexpr int columns() const { return value_heads * padded_value_dim(); }
  constexpr int value_tiles_per_chunk() const { return columns() / kTileRows; }
  constexpr float* state_column(int64_t slot, int column) const {
    return states + (slot * columns() + column) * kDeltaKeyDim;
  }
  constexpr Bf16* conv_state(int64_t slot, int age) const {
    return conv_states + (slot * (kDeltaConvWidth - 1) + age) * channels();
  }
};

// Sequences with no chunks: the convolution, the norms and the gates, and then the recurrence.
void convolve_tokens(const Gpu& gpu, const StepView& step, const DeltaView& layer,
                     Rows<Bf16> projected);
void scan_tokens(const Gpu& gpu, const StepView& step, const DeltaView& layer);

// The others: the convolution and the norms, what each chunk can do alone, and the recurrence.
void convolve_chunks(const Gpu& gpu, const StepView& step, const DeltaView& layer,
                     Rows<Bf16> projected);
void mix_chunks(const Gpu& gpu, const StepView& step, const DeltaView& layer, Rows<Bf16> projected);
void scan_chunks(const Gpu& gpu, const StepView& step, const DeltaView& layer);

// The gated norm.
void finish_delta(const Gpu& gpu, const StepView& step, const DeltaView& layer,
                  Rows<Bf16> projected, const EncodedRows& out);

}  // namespace sluice::cuda
