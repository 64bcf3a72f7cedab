#pragma once

// Cuts the product of some rows and a piece of one panel into register tiles.

#include <algorithm>

#include "backend/cpu/kernels/formats.h"

namespace sluice::cpu::SLUICE_ISA {

template <typename Format>
inline constexpr size_t kPanelStepBytes = size_t{kPanelVectors} * Format::kWeightBytes;

struct PanelProduct {
  const std::byte* weights = nullptr;
  int steps = 0;
  const std::byte* const* inputs = nullptr;  // [rows]
  size_t input_offset = 0;                   // in bytes, of the first step
  int rows = 0;
  float* sums = nullptr;  // [rows, kPanelWidth] of the format's sum type
  size_t sum_stride = 0;
  bool accumulate = false;
  // As many weights again, which a later product will want. Their prefetches are spread evenly
  // over this one, so that memory and arithmetic are busy at the same time.
  const std::byte* upcoming = nullptr;
};

// Walks the upcoming weights at the pace of the tile that it is given to.
struct Prefetch {
  const std::byte* next;
  size_t bytes_per_round;
};

// Steps per round of a tile's loop.
inline constexpr int kRoundSteps = 4;

// So few rows are bound by memory. They take one pass over a panel, prefetching just ahead into L1;
// more rows take several passes over a chunk while the next chunk comes into L2.
template <typename Format>
inline constexpr int kStreamingRows = std::min(Format::kWideRows, Format::kMaxRows / 2);

template <typename Format, int R, int V>
__attribute__((noinline)) void multiply_tile(const PanelProduct& product, int first_row,
                                             int first_vector, Prefetch prefetch) {
  using Sum = typename Format::Sum;
  constexpr int kRoundLines = ceil_div(kRoundSteps * V * Format::kWeightBytes, 64);
  const size_t sum_stride = product.sum_stride;
  float* const place = product.sums + first_row * sum_stride + first_vector * kLanes;

  Sum sums[R][V];
  RowPointers<R> inputs;
  SLUICE_UNROLL
  for (int r = 0; r < R; ++r) {
    inputs[r] = product.inputs[first_row + r] + product.input_offset;
    SLUICE_UNROLL
    for (int v = 0; v < V; ++v) {
      sums[r][v] = product.accumulate ? load<Sum>(place + r * sum_stride + v * kLanes) : Sum{};
    }
  }

  const std::byte* weights = product.weights + first_vector * Format::kWeightBytes;
  size_t at = 0;
  const auto advance = [&]() __attribute__((always_inline)) {
    Format::step(sums, weights, inputs, at);
    weights += kPanelStepBytes<Format>;
    at += Format::kInputBytes;
  };
  for (int round = product.steps / kRoundSteps; round > 0; --round) {
    SLUICE_UNROLL
    for (int line = 0; line < kRoundLines; ++line) {
      __builtin_prefetch(prefetch.next + line * 64, 0, R <= kStreamingRows<Format> ? 3 : 2);
    }
    prefetch.next += prefetch.bytes_per_round;
    SLUICE_UNROLL
    for (int step = 0; step < kRoundSteps; ++step) advance();
  }
#pragma GCC unroll 1
  while (at < static_cast<size_t>(product.steps) * Format::kInputBytes) advance();

  SLUICE_UNROLL
  for (int r = 0; r < R; ++r) {
    SLUICE_UNROLL
    for (int v = 0; v < V; ++v) store(sums[r][v], place + r * sum_stride + v * kLanes);
  }
}

// `rows` rows across the whole panel, which takes one tile or two.
template <typename Format, int R = Format::kMaxRows>
SLUICE_INLINE void multiply_rows(const PanelProduct& product, int first_row, int rows,
                                 Prefetch prefetch) {
  if constexpr (R > 1) {
    if (rows < R) return multiply_rows<Format, R - 1>(product, first_row, rows, prefetch);
  }
  if constexpr (R > Format::kWideRows) {
    constexpr int kHalf = kPanelVectors / 2;
    prefetch.bytes_per_round /= 2;
    multiply_tile<Format, R, kHalf>(product, first_row, 0, prefetch);
    prefetch.next += prefetch.bytes_per_round * (product.steps / kRoundSteps);
    multiply_tile<Format, R, kHalf>(product, first_row, kHalf, prefetch);
  } else {
    multiply_tile<Format, R, kPanelVectors>(product, first_row, 0, prefetch);
  }
}

// Rows are shared evenly between the tiles: a last, short tile would run at a fraction of the
// speed.
template <typename Format>
void multiply_panel(const PanelProduct& product) {
  const int tiles = ceil_div(product.rows, Format::kMaxRows);
  const int short_rows = product.rows / tiles;
  const int tall_tiles = product.rows % tiles;
  Prefetch prefetch = {product.upcoming, kRoundSteps * kPanelStepBytes<Format> / tiles};
  for (int tile = 0, row = 0; tile < tiles; ++tile) {
    const int rows = short_rows + (tile < tall_tiles ? 1 : 0);
    multiply_rows<Format>(product, row, rows, prefetch);
    prefetch.next += prefetch.bytes_per_round * (product.steps / kRoundSteps);
    row += rows;
  }
}

}  // namespace sluice::cpu::SLUICE_ISA
