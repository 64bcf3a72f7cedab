#pragma once

// Tiles in a vector core's unified buffer, and the instructions on them. Each instruction ends
// before the next of its pipe begins.

#include "backend/ascend/kernels/core.h"

namespace sluice::ascend::kernels {

// The rest of the buffer is PTO's own.
inline constexpr uint32_t kUnifiedBytes = 184 << 10;

template <typename T, int kRows, int kCols>
using Tile = pto::Tile<pto::TileType::Vec, T, kRows, kCols, pto::BLayout::RowMajor, pto::DYNAMIC,
                       pto::DYNAMIC>;

// The first `rows` x `cols` of a tile that has room for kRows x kCols.
template <typename T, int kRows, int kCols>
AICORE inline Tile<T, kRows, kCols> tile_at(uint32_t offset, int rows, int cols) {
  Tile<T, kRows, kCols> tile(rows, cols);
  pto::TASSIGN(tile, offset);
  return tile;
}

template <int kSize, typename T = float>
AICORE inline auto row_at(uint32_t offset, int size) {
  return tile_at<T, 1, kSize>(offset, 1, size);
}

// The same bytes as `row_at`, as a value for each row of another tile.
template <int kSize>
AICORE inline auto column_at(uint32_t offset, int size) {
  pto::Tile<pto::TileType::Vec, float, kSize, 1, pto::BLayout::ColMajor, pto::DYNAMIC, 1> tile(
      size);
  pto::TASSIGN(tile, offset);
  return tile;
}

using Input = Handoff<PIPE_MTE2, PIPE_V>;
using Output = Handoff<PIPE_V, PIPE_MTE3>;

template <typename AnyTile, typename T>
AICORE inline void load(AnyTile tile, Matrix<T> from) {
  auto source = global_tensor(from, tile.GetValidRow(), tile.GetValidCol());
  observe<PIPE_MTE2>(tile, source);
  pto::TLOAD(tile, source);
}

template <typename T, typename AnyTile>
AICORE inline void store(Matrix<T> to, AnyTile tile) {
  auto target = global_tensor(to, tile.GetValidRow(), tile.GetValidCol());
  observe<PIPE_MTE3>(target, tile);
  pto::TSTORE(target, tile);
}

// The first operand is the result.
#define SLUICE_VECTOR_OP(name, instruction)       \
  template <typename... Operands>                 \
  AICORE inline void name(Operands... operands) { \
    observe<PIPE_V>(operands...);                 \
    pto::instruction(operands...);                \
    barrier<PIPE_V>();                            \
  }

SLUICE_VECTOR_OP(fill, TEXPANDS)
SLUICE_VECTOR_OP(add, TADD)
SLUICE_VECTOR_OP(subtract, TSUB)
SLUICE_VECTOR_OP(multiply, TMUL)
SLUICE_VECTOR_OP(divide, TDIV)
SLUICE_VECTOR_OP(maximum, TMAX)
SLUICE_VECTOR_OP(add_scalar, TADDS)
SLUICE_VECTOR_OP(scale, TMULS)
SLUICE_VECTOR_OP(at_least, TMAXS)
SLUICE_VECTOR_OP(at_most, TMINS)
SLUICE_VECTOR_OP(magnitude, TABS)
SLUICE_VECTOR_OP(exponential, TEXP)
SLUICE_VECTOR_OP(logarithm, TLOG)
SLUICE_VECTOR_OP(square_root, TSQRT)
SLUICE_VECTOR_OP(repeat_row, TCOLEXPAND)
SLUICE_VECTOR_OP(scale_cols, TCOLEXPANDMUL)  // by a row
SLUICE_VECTOR_OP(scale_rows, TROWEXPANDMUL)  // by a column
SLUICE_VECTOR_OP(subtract_column, TROWEXPANDSUB)
SLUICE_VECTOR_OP(sum_cols, TCOLSUM)  // into a row
// These three take a tile like their source to work in.
SLUICE_VECTOR_OP(sum_rows, TROWSUM)
SLUICE_VECTOR_OP(max_rows, TROWMAX)
SLUICE_VECTOR_OP(transpose, TTRANS)

#undef SLUICE_VECTOR_OP

// Rounds to nearest even.
template <typename To, typename From>
AICORE inline void convert(To to, From from) {
  constexpr bool kWidens = sizeof(typename To::DType) > sizeof(typename From::DType);
  observe<PIPE_V>(to, from);
  pto::TCVT(to, from, kWidens ? pto::RoundMode::CAST_NONE : pto::RoundMode::CAST_RINT);
  barrier<PIPE_V>();
}

// 1 + exp(-x), which is what sigmoid and SiLU divide by.
template <typename Floats>
AICORE inline void sigmoid_divisor(Floats out, Floats x) {
  scale(out, x, -1.0F);
  exponential(out, out);
  add_scalar(out, out, 1.0F);
}

}  // namespace sluice::ascend::kernels
