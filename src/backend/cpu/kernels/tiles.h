#pragma once

// Cuts the product of some rows and a piece of one panel into register tiles.

#include <algorithm>

#include "backend/cpu/kernels/fp8_format.h"
#include "backend/cpu/kernels/int8_format.h"
#include "backend/cpu/kernels/tuning.h"

namespace sluice::cpu::SLUICE_ISA {

template <typename Format>
inline constexpr size_t kPanelStepBytes = size_t{kPanelVectors} * Format::kWeightBytes;

struct PanelProduct {
  const std::byte* weights = nullptr;
  int k_steps = 0;
  const std::byte* const* inputs = nullptr;  // [rows]
  size_t input_offset = 0;                   // in bytes, of the first K-step
  int rows = 0;
  float* sums = nullptr;  // [rows, kPanelWidth] of the format's sum type
  size_t sum_stride = 0;
  bool accumulate = false;
  bool is_half_empty = false;  // the sums of the panel's second half may be left alone
  // As many weights again, which a later product will want. Their prefetches are spread evenly
  // over this one, so that memory and arithmetic are busy at the same time.
  const std::byte* upcoming = nullptr;
  Scaling scaling{};  // of a Scaled format, whose K-steps start at a span and are whole blocks
};

// Walks the upcoming weights at the pace of the tile that it is given to.
struct Prefetch {
  const std::byte* next;
  size_t bytes_per_round;

  // For one of several tiles, each of which has only a few lines.
  SLUICE_INLINE void advance() {
#pragma GCC unroll 1
    for (size_t at = 0; at < bytes_per_round; at += 64)
      __builtin_prefetch(next + at, 0, kTuning.prefetches_into_l1 ? 3 : 2);
    next += bytes_per_round;
  }

  // Part `part` of a round of `kLines`. A burst of more lines would stall the core, and leave
  // memory idle during the arithmetic after it. Tiles that share a panel repeat some lines.
  template <int kLines, int kParts>
  SLUICE_INLINE void stream(int part) {
    const int end = (part + 1) * kLines / kParts;
    SLUICE_UNROLL
    for (int line = part * kLines / kParts; line < end; ++line)
      __builtin_prefetch(next + line * 64, 0, 3);
    if (part == kParts - 1) next += bytes_per_round;
  }
};

// K-steps per round of a tile's loop.
inline constexpr int kRoundSteps = kBlockSteps;

// What a round reads of a panel, with its share of the scales.
template <typename Format>
size_t block_bytes(const Scaling& scaling) {
  const size_t weights = kRoundSteps * kPanelStepBytes<Format>;
  if constexpr (!Scaled<Format>) return weights;
  return weights + kPanelWidth * span_scale_bytes(scaling) * kScaleBlock / span_cols(scaling);
}

// So few rows are bound by memory. They take one pass over a panel, prefetching just ahead into L1;
// more rows take several passes over a chunk while the next chunk is fetched.
template <typename Format>
inline constexpr int kStreamingRows = std::min(Format::kWideRows, Format::kMaxRows / 2);
#if defined(SLUICE_PLAIN_AVX2)
template <>
inline constexpr int kStreamingRows<Int8Format> = Int8Format::kMaxRows;
#endif

template <typename Format, int R>
inline constexpr bool kTileStreams = kTuning.prefetches_into_l1 || R <= kStreamingRows<Format>;

template <typename Format, int R, int V>
__attribute__((noinline)) void multiply_tile(const PanelProduct& product, int first_row,
                                             int first_vector, Prefetch prefetch) {
  using Sum = typename Format::Sum;
  constexpr int kRoundLines = ceil_div(kRoundSteps * V * Format::kWeightBytes, 64);
  constexpr bool kIsStreaming = kTileStreams<Format, R>;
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

  // A K-step may be several units, each of which has all of the panel's vectors side by side.
  const std::byte* weights =
      product.weights + first_vector * std::min(Format::kWeightBytes, kVectorBytes);
  size_t at = 0;
  const auto advance = [&]() __attribute__((always_inline)) {
    Format::k_step(sums, weights, inputs, at);
    weights += kPanelStepBytes<Format>;
    at += Format::kInputBytes;
  };
  constexpr bool kHasRounds = requires { typename Format::Rounds; };
  if constexpr (kHasRounds) Format::Rounds::rearrange(sums);
  for (int round = product.k_steps / kRoundSteps; round > 0; --round) {
    if constexpr (!kIsStreaming) prefetch.advance();
    if constexpr (kHasRounds) {
      if constexpr (kIsStreaming) prefetch.stream<kRoundLines, 1>(0);
      Format::Rounds::round(sums, weights, inputs, at);
      weights += kRoundSteps * kPanelStepBytes<Format>;
      at += kRoundSteps * Format::kInputBytes;
    } else {
      SLUICE_UNROLL
      for (int k_step = 0; k_step < kRoundSteps; ++k_step) {
        if constexpr (kIsStreaming) prefetch.stream<kRoundLines, kRoundSteps>(k_step);
        advance();
      }
    }
  }
  if constexpr (kHasRounds) Format::Rounds::rearrange(sums);
#pragma GCC unroll 1
  while (at < static_cast<size_t>(product.k_steps) * Format::kInputBytes) advance();

  SLUICE_UNROLL
  for (int r = 0; r < R; ++r) {
    SLUICE_UNROLL
    for (int v = 0; v < V; ++v) store(sums[r][v], place + r * sum_stride + v * kLanes);
  }
}

// One number of a span for each output of a panel. Returns the place of the next.
__attribute__((noinline)) inline const std::byte* load_scales(ScaleType type, const std::byte* from,
                                                              Floats (&scales)[kPanelVectors]) {
  const auto each = [&](auto stored, auto decode) __attribute__((always_inline)) {
    SLUICE_UNROLL
    for (Floats& scale : scales) {
      scale = decode(load<decltype(stored)>(from));
      from += sizeof(stored);
    }
    return from;
  };
  switch (type) {
    case ScaleType::kF16:
      return each(Halves(), [](Halves bits) { return from_f16(bits); });
    case ScaleType::kBf16:
      return each(Halves(), [](Halves bits) { return from_bf16(bits); });
    case ScaleType::kInt8:
      return each(Bytes(), [](Bytes bits) { return from_int8(bits); });
    case ScaleType::kE8m0:
      return each(Bytes(), [](Bytes bits) {
        const Ints exponents = (widen(bits) & 0xFF) << 23;
        return bits_as<Floats>(max(exponents, Ints{} + bits_as<int32_t>(0x1p-127F)));
      });
    default:
      return each(Floats(), [](Floats bits) { return bits; });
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
    if (product.is_half_empty) return;
    prefetch.next += prefetch.bytes_per_round * (product.k_steps / kRoundSteps);
    multiply_tile<Format, R, kHalf>(product, first_row, kHalf, prefetch);
  } else {
    multiply_tile<Format, R, kPanelVectors>(product, first_row, 0, prefetch);
  }
}

// Rows are shared evenly between the tiles: a last, short tile would run at a fraction of the
// speed.
struct RowTiles {
  SLUICE_INLINE RowTiles(int rows, int max_rows)
      : count(ceil_div(rows, max_rows)), short_rows(rows / count), tall_tiles(rows % count) {}

  // Calls `use(first_row, rows)` for each.
  template <typename Use>
  SLUICE_INLINE void for_each(Use use) const {
    for (int tile = 0, row = 0; tile < count; ++tile) {
      const int rows = short_rows + (tile < tall_tiles ? 1 : 0);
      use(row, rows);
      row += rows;
    }
  }

  int count;
  int short_rows;
  int tall_tiles;  // these come first, and have one row more
};

// A round has `upcoming_round_bytes` to prefetch.
template <typename Format>
void multiply_in_vectors(const PanelProduct& product, size_t upcoming_round_bytes) {
  const RowTiles tiles(product.rows, Format::kMaxRows);
  Prefetch prefetch = {product.upcoming, upcoming_round_bytes / tiles.count};
  tiles.for_each([&](int first_row, int rows) __attribute__((always_inline)) {
    multiply_rows<Format>(product, first_row, rows, prefetch);
    prefetch.next += prefetch.bytes_per_round * (product.k_steps / kRoundSteps);
  });
}

}  // namespace sluice::cpu::SLUICE_ISA
