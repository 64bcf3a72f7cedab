#pragma once

// What the vector cores of the fused operator do to rows, in blocks of 8 x 512.

#include "backend/ascend/kernels/vector.h"

namespace sluice::ascend::kernels {

inline constexpr int kBlockRows = 8;
inline constexpr int kBlockCols = 512;

// Offsets into the unified buffer.
namespace ub {

inline constexpr uint32_t kBlockBytes = kBlockRows * kBlockCols * 4;
inline constexpr uint32_t kInputs = 0;  // two blocks
inline constexpr uint32_t kValues = kInputs + 2 * kBlockBytes;
inline constexpr uint32_t kOther = kValues + kBlockBytes;
inline constexpr uint32_t kSpare = kOther + kBlockBytes;
inline constexpr uint32_t kOutput = kSpare + kBlockBytes;          // of 16 bits a value
inline constexpr uint32_t kColInputs = kOutput + kBlockBytes / 2;  // two rows
inline constexpr uint32_t kRowInputs = kColInputs + 2 * kBlockCols * 4;
inline constexpr uint32_t kPeaks = kRowInputs + 32;
inline constexpr uint32_t kMultipliers = kPeaks + 32;
inline constexpr uint32_t kScales = kMultipliers + 32;
inline constexpr uint32_t kEnd = kScales + 32;

}  // namespace ub

template <typename T = float>
AICORE inline auto block_at(uint32_t offset, int rows, int cols) {
  return tile_at<T, kBlockRows, kBlockCols>(offset, rows, cols);
}

// Each source's `compute` leaves a block of its rows, from column `col` on, in kValues.
struct StoredRows {
  AICORE void compute(int rows, int col, int cols) const {
    input.acquire();
    load(block_at<bfloat16_t>(ub::kInputs, rows, cols), matrix.at(0, col));
    input.publish();
    convert(block_at(ub::kValues, rows, cols), block_at<bfloat16_t>(ub::kInputs, rows, cols));
    input.release();
  }

  const Input& input;
  Matrix<bfloat16_t> matrix;
};

// The cube's sums as values. With `kSwiglu`, the rows are [gate | up].
template <typename Sum, bool kSwiglu>
struct SummedRows {
  static constexpr int kParts = kSwiglu ? 2 : 1;
  static constexpr bool kIsScaled = std::is_same_v<Sum, int32_t>;

  AICORE void compute(int rows, int col, int cols) const {
    input.acquire();
    for (int part = 0; part < kParts; ++part) {
      const int first = part * sums.stride / 2 + col;
      load(block_at<Sum>(ub::kInputs + part * ub::kBlockBytes, rows, cols), sums.at(0, first));
      if (kIsScaled) load(col_inputs(part, cols), col_scales.at(0, first));
    }
    if (kIsScaled) load(row_at<kBlockRows>(ub::kRowInputs, rows), row_scales);
    input.publish();
    for (int part = 0; part < kParts; ++part) {
      const auto loaded = block_at<Sum>(ub::kInputs + part * ub::kBlockBytes, rows, cols);
      const auto values = block_at(part == 0 ? ub::kValues : ub::kOther, rows, cols);
      if constexpr (kIsScaled) {
        convert(values, loaded);
        scale_cols(values, values, col_inputs(part, cols));
        scale_rows(values, values, column_at<kBlockRows>(ub::kRowInputs, rows));
      } else {
        scale(values, loaded, 1.0F);
      }
    }
    input.release();
    if (!kSwiglu) return;
    const auto gate = block_at(ub::kValues, rows, cols);
    sigmoid_divisor(block_at(ub::kSpare, rows, cols), gate);
    divide(gate, gate, block_at(ub::kSpare, rows, cols));
    multiply(gate, gate, block_at(ub::kOther, rows, cols));
  }

  static AICORE auto col_inputs(int part, int cols) {
    return row_at<kBlockCols>(ub::kColInputs + part * kBlockCols * 4, cols);
  }

  const Input& input;
  Matrix<Sum> sums;
  Matrix<float> col_scales;
  Matrix<float> row_scales;
};

// Leaves kValues in kOutput as BF16. The caller stores them, and then releases `output`.
AICORE inline void round_block(const Output& output, int rows, int cols) {
  output.acquire();
  convert(block_at<bfloat16_t>(ub::kOutput, rows, cols), block_at(ub::kValues, rows, cols));
  output.publish();
}

// `quantize_int8` of whole rows. Their scales are left at offset `scales`.
template <typename Source>
AICORE void quantize_rows(const Source& source, const Output& output, int rows, Matrix<int8_t> to,
                          uint32_t scales) {
  constexpr float kRoundingShift = 12582912.0F;  // a float this large has no fraction
  const auto peaks = row_at<kBlockRows>(ub::kPeaks, rows);
  const auto multipliers = row_at<kBlockRows>(ub::kMultipliers, rows);
  const auto sums = row_at<kBlockRows>(scales, rows);
  fill(peaks, 1e-30F);
  fill(sums, 0.0F);
  for (int col = 0; col < to.stride; col += kBlockCols) {
    const int cols = lesser(kBlockCols, to.stride - col);
    source.compute(rows, col, cols);
    magnitude(block_at(ub::kOther, rows, cols), block_at(ub::kValues, rows, cols));
    max_rows(column_at<kBlockRows>(ub::kMultipliers, rows), block_at(ub::kOther, rows, cols),
             block_at(ub::kSpare, rows, cols));
    maximum(peaks, peaks, multipliers);
    sum_rows(column_at<kBlockRows>(ub::kMultipliers, rows), block_at(ub::kOther, rows, cols),
             block_at(ub::kSpare, rows, cols));
    add(sums, sums, multipliers);
  }
  // A maximum may pass over NaN, which must reach the scale.
  scale(sums, sums, 0.0F);
  add(peaks, peaks, sums);
  fill(multipliers, 127.0F);
  divide(row_at<kBlockRows>(scales, rows), peaks, multipliers);
  divide(multipliers, multipliers, peaks);

  for (int col = 0; col < to.stride; col += kBlockCols) {
    const int cols = lesser(kBlockCols, to.stride - col);
    if (to.stride > kBlockCols) source.compute(rows, col, cols);
    const auto values = block_at(ub::kValues, rows, cols);
    scale_rows(values, values, column_at<kBlockRows>(ub::kMultipliers, rows));
    // The way to INT8 leads through F16, which would round a second time.
    add_scalar(values, values, kRoundingShift);
    add_scalar(values, values, -kRoundingShift);
    convert(block_at<half>(ub::kSpare, rows, cols), values);
    output.acquire();
    convert(block_at<int8_t>(ub::kOutput, rows, cols), block_at<half>(ub::kSpare, rows, cols));
    output.publish();
    store(to.at(0, col), block_at<int8_t>(ub::kOutput, rows, cols));
    output.release();
  }
}

}  // namespace sluice::ascend::kernels
