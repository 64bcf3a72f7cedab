#pragma once

// Cuts the product of some rows and a piece of one panel into register tiles.

#include "backend/cpu/kernels/formats.h"

namespace sluice::cpu::SLUICE_ISA {

template <typename Format>
inline constexpr size_t kPanelStepBytes = kPanelVectors* Format::kWeightBytes;

struct PanelProduct {
  const std::byte* weights = nullptr;
  int steps = 0;
  const std::byte* const* inputs = nullptr;  // [rows]
  size_t input_offset = 0;                   // in bytes, of the first step
  int rows = 0;
  float* sums = nullptr;  // [rows, kPanelWidth] of the format's sum type
  size_t sum_stride = 0;
  bool accumulate = false;
  // What will be multiplied later. Its prefetches are spread evenly over this product, so that
  // memory and arithmetic are busy at the same time.
  const std::byte* upcoming = nullptr;
  size_t upcoming_bytes_per_step = 0;
};

template <typename Format, int R, int V>
__attribute__((noinline)) void multiply_tile(const PanelProduct& product, int first_row,
                                             int first_vector, const std::byte* upcoming,
                                             size_t upcoming_stride) {
  using Sum = typename Format::Sum;
  constexpr int kLinesPerStep = ceil_div(V * Format::kWeightBytes, 64);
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
  const size_t end = static_cast<size_t>(product.steps) * Format::kInputBytes;
  size_t at = 0;
  do {
    SLUICE_UNROLL
    for (int line = 0; line < kLinesPerStep; ++line) __builtin_prefetch(upcoming + line * 64, 0, 2);
    Format::step(sums, weights, inputs, at);
    upcoming += upcoming_stride;
    weights += kPanelStepBytes<Format>;
    at += Format::kInputBytes;
  } while (at < end);

  SLUICE_UNROLL
  for (int r = 0; r < R; ++r) {
    SLUICE_UNROLL
    for (int v = 0; v < V; ++v) store(sums[r][v], place + r * sum_stride + v * kLanes);
  }
}

// `rows` rows across the whole panel, which takes one tile or two.
template <typename Format, int R = Format::kMaxRows>
SLUICE_INLINE void multiply_rows(const PanelProduct& product, int first_row, int rows,
                                 const std::byte* upcoming, size_t upcoming_stride) {
  if constexpr (R > 1) {
    if (rows < R)
      return multiply_rows<Format, R - 1>(product, first_row, rows, upcoming, upcoming_stride);
  }
  if constexpr (R <= Format::kWideRows) {
    multiply_tile<Format, R, kPanelVectors>(product, first_row, 0, upcoming, upcoming_stride);
  } else {
    constexpr int kHalf = kPanelVectors / 2;
    const size_t stride = ceil_div<size_t>(upcoming_stride, 2);
    multiply_tile<Format, R, kHalf>(product, first_row, 0, upcoming, stride);
    multiply_tile<Format, R, kHalf>(product, first_row, kHalf, upcoming + stride * product.steps,
                                    stride);
  }
}

// Rows are shared evenly between the tiles, since a last short tile would run at a fraction of the
// speed.
template <typename Format>
void multiply_panel(const PanelProduct& product) {
  const int tiles = ceil_div(product.rows, Format::kMaxRows);
  const int short_rows = product.rows / tiles;
  const int tall_tiles = product.rows % tiles;
  const size_t stride = ceil_div<size_t>(product.upcoming_bytes_per_step, tiles);
  for (int tile = 0, row = 0; tile < tiles; ++tile) {
    const int rows = short_rows + (tile < tall_tiles ? 1 : 0);
    multiply_rows<Format>(product, row, rows, product.upcoming + stride * tile * product.steps,
                          stride);
    row += rows;
  }
}

}  // namespace sluice::cpu::SLUICE_ISA
