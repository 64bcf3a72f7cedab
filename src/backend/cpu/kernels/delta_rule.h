#pragma once

// The gated delta rule, a window of tokens at a time. For each token, the rule is
//
//   S = decay S;   delta = beta (v - S^T k);   S = S + k delta^T;   out = S^T q.
//
// The stored S is that of the window's start. A token reads it, and adds what the window's deltas
// would have put there; only the window's last token writes it. Windows are counted from the start
// of the sequence, so no rounding depends on how its tokens are cut into steps.

#include "backend/cpu/kernels/simd.h"
#include "spec/step.h"

namespace sluice::cpu::SLUICE_ISA::delta {

inline constexpr int kWindow = kDeltaWindowTokens;
inline constexpr int kTileVectors = kHas32Registers ? 4 : 2;
inline constexpr int kTileWidth = kTileVectors * kLanes;  // S is [tiles, rows, kTileWidth]
inline constexpr int kBlockRows = 4;                      // its rows are a multiple of this
inline constexpr int kPrefetchFloats = 1024;

using TileRow = Floats[kTileVectors];

// Of one value head.
struct Gates {
  float decays[kWindow];
  float betas[kWindow];
};

// A window of one key head. Tokens before `done` went through an earlier step, and have no query.
struct Window {
  int done = 0;
  int end = 0;
  int rows = 0;  // of S. Keys and queries are padded with zeros to whole tiles.
  const float* keys[kWindow];
  const float* queries[kWindow];
  float key_overlaps[kWindow][kWindow];    // [t][j]: k_t . k_j, for j < t
  float query_overlaps[kWindow][kWindow];  // [t][j]: q_t . k_j, for j <= t

  void find_overlaps() {
    for (int t = done; t < end; ++t) {
      for (int j = 0; j <= t; ++j) {
        Floats with_key{};
        Floats with_query{};
        for (int i = 0; i < rows; i += kLanes) {
          const Floats earlier = load(keys[j] + i);
          with_key = mul_add(load(keys[t] + i), earlier, with_key);
          with_query = mul_add(load(queries[t] + i), earlier, with_query);
        }
        key_overlaps[t][j] = sum_lanes(with_key);
        query_overlaps[t][j] = sum_lanes(with_query);
      }
    }
  }
};

// sums[r] += the sum over i < count of factor(r, i) * row i of `tile`
template <bool kPrefetches = false, int R, typename Factor>
SLUICE_INLINE void add_rows(TileRow (&sums)[R], const float* tile, int count, Factor factor) {
#pragma GCC unroll 2
  for (int i = 0; i < count; ++i, tile += kTileWidth) {
    if constexpr (kPrefetches) {
      for (int at = 0; at < kTileWidth; at += 16) __builtin_prefetch(tile + kPrefetchFloats + at);
    }
    TileRow row;
    SLUICE_UNROLL
    for (int v = 0; v < kTileVectors; ++v) row[v] = load(tile + v * kLanes);
    SLUICE_UNROLL
    for (int r = 0; r < R; ++r) {
      const Floats scale = splat(factor(r, i));
      SLUICE_UNROLL
      for (int v = 0; v < kTileVectors; ++v) sums[r][v] = mul_add(row[v], scale, sums[r][v]);
    }
  }
}

// One of the key head's value heads, over a window.
class ValueHead {
 public:
  ValueHead(const Window& window, const Gates& gates) : window_(window), gates_(gates) {
    for (int t = window.done; t < window.end; ++t) {
      float fade = 1;
      for (int j = t; j >= 0; --j) {
        delta_fades_[t][j] = fade;
        fade *= gates.decays[j];
        if (fade < kMinFade) fade = 0;
      }
      state_fades_[t] = fade;
    }
  }

  // `deltas` is [kWindow, kTileWidth]. `values` is this tile of the v of token `done`, and the
  // later tokens' follow at `stride`. The outputs replace them.
  void run_tile(float* tile, float* deltas, float* values, ptrdiff_t stride) const {
    int t = window_.done;
    for (; t + 2 <= window_.end; t += 2, values += 2 * stride)
      run_tokens<2>(t, tile, deltas, values, stride);
    if (t < window_.end) run_tokens<1>(t, tile, deltas, values, stride);
    if (window_.end == kWindow) write_tile(tile, deltas);
  }

 private:
  // Less would be lost in any sum, and would lead to subnormals, which are slow.
  static constexpr float kMinFade = 0x1p-80F;

  template <int kTokens>
  void run_tokens(int first, const float* tile, float* deltas, float* values,
                  ptrdiff_t stride) const {
    const float* readers[2 * kTokens];
    for (int n = 0; n < kTokens; ++n) {
      readers[2 * n] = window_.keys[first + n];
      readers[2 * n + 1] = window_.queries[first + n];
    }
    TileRow reads[2 * kTokens] = {};
    // A lone token, as in decode, is bound by memory. The deltas lie between one tile and the next.
    for (int at = 0; kTokens == 1 && at < kWindow * kTileWidth; at += 16)
      __builtin_prefetch(deltas + kPrefetchFloats + at);
    add_rows<kTokens == 1>(reads, tile, window_.rows, [&](int r, int i) { return readers[r][i]; });
    SLUICE_UNROLL
    for (int n = 0; n < kTokens; ++n)
      finish_token(first + n, reads[2 * n], reads[2 * n + 1], deltas, values + n * stride);
  }

  SLUICE_INLINE void finish_token(int t, const TileRow& by_key, const TileRow& by_query,
                                  float* deltas, float* values) const {
    enum { kRecalled, kOut };
    TileRow sums[2];
    SLUICE_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      sums[kRecalled][v] = by_key[v] * state_fades_[t];
      sums[kOut][v] = by_query[v] * state_fades_[t];
    }
    add_rows(sums, deltas, t, [&](int r, int j) {
      return (r == kOut ? window_.query_overlaps : window_.key_overlaps)[t][j] * delta_fades_[t][j];
    });
    const Floats own_overlap = splat(window_.query_overlaps[t][t]);
    SLUICE_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const Floats delta = (load(values + v * kLanes) - sums[kRecalled][v]) * gates_.betas[t];
      store(delta, deltas + t * kTileWidth + v * kLanes);
      store(mul_add(delta, own_overlap, sums[kOut][v]), values + v * kLanes);
    }
  }

  void write_tile(float* tile, float* deltas) const {
    constexpr int kLast = kWindow - 1;
    for (int j = 0; j < kWindow; ++j) {
      float* delta = deltas + j * kTileWidth;
      SLUICE_UNROLL
      for (int i = 0; i < kTileWidth; i += kLanes)
        store(load(delta + i) * delta_fades_[kLast][j], delta + i);
    }
    const Floats fade = splat(state_fades_[kLast]);
    for (int first = 0; first < window_.rows; first += kBlockRows) {
      TileRow sums[kBlockRows];
      SLUICE_UNROLL
      for (int r = 0; r < kBlockRows; ++r) {
        SLUICE_UNROLL
        for (int v = 0; v < kTileVectors; ++v)
          sums[r][v] = load(tile + r * kTileWidth + v * kLanes) * fade;
      }
      add_rows(sums, deltas, kWindow, [&](int r, int j) { return window_.keys[j][first + r]; });
      SLUICE_UNROLL
      for (int r = 0; r < kBlockRows; ++r, tile += kTileWidth) {
        SLUICE_UNROLL
        for (int v = 0; v < kTileVectors; ++v) store(sums[r][v], tile + v * kLanes);
      }
    }
  }

  const Window& window_;
  const Gates& gates_;
  // What the decays up to token t leave of the stored S, and [t][j] of token j's delta.
  float state_fades_[kWindow];
  float delta_fades_[kWindow][kWindow];
};

}  // namespace sluice::cpu::SLUICE_ISA::delta
