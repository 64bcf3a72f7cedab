#pragma once

// What Gated DeltaNet does to rows before and after the delta rule, in tiles of 64 rows of a head.

#include "backend/ascend/kernels/delta_views.h"
#include "backend/ascend/kernels/vector.h"

namespace sluice::ascend::kernels {

class DeltaRows {
 public:
  AICORE explicit DeltaRows(const DeltaLaunch& launch) : launch_(launch), views_(launch) {}

  // The causal convolution, the lengths of queries and keys, and the gates.
  AICORE void convolve() const {
    Turns turns(vector_index(), vector_cores());
    const int heads = 2 * launch_.key_heads + launch_.value_heads;
    for (int task = turns.first_of(launch_.sequences * heads); task < launch_.sequences * heads;
         task += vector_cores())
      convolve_head(read_entry<DeltaSequence>(launch_.sequence_table, task / heads), task % heads);
    const int tiles = blocks_of(launch_.rows, kRows);
    for (int task = turns.first_of(tiles); task < tiles; task += vector_cores())
      find_gates(task * kRows, lesser(kRows, launch_.rows - task * kRows));
  }

  AICORE void gate_and_norm() const {
    const int heads = launch_.value_heads;
    const int cols = launch_.value_dim;
    for (int task = vector_index(); task < blocks_of(launch_.rows, kRows) * heads;
         task += vector_cores()) {
      const int first = task / heads * kRows;
      const int head = task % heads;
      const int rows = lesser(kRows, launch_.rows - first);
      const auto values = tile(kValues, rows, cols);
      const auto gate = tile(kWide, rows, cols);
      input_.acquire();
      load(tile(kFloatInput, rows, cols), views_.results(first, head));
      load(tile<bfloat16_t>(kInput, rows, cols),
           projected().at(first, launch_.channels + head * cols));
      load(weights(0, cols), Matrix<float>{launch_.norm, cols});
      input_.publish();
      scale(values, tile(kFloatInput, rows, cols), 1.0F);
      normalize(rows, cols, 1.0F / static_cast<float>(cols), launch_.norm_eps, 1.0F);
      scale_cols(values, values, weights(0, cols));
      convert(gate, tile<bfloat16_t>(kInput, rows, cols));
      input_.release();
      multiply(values, values, gate);
      sigmoid_divisor(gate, gate);
      divide(values, values, gate);
      output_.acquire();
      convert(tile<bfloat16_t>(kHalfOutput, rows, cols), values);
      output_.publish();
      store(Matrix<bfloat16_t>{launch_.out, heads * cols}.at(first, head * cols),
            tile<bfloat16_t>(kHalfOutput, rows, cols));
      output_.release();
    }
  }

 private:
  static constexpr int kRows = kChunkTokens;
  static constexpr int kPast = kConvWidth - 1;
  static constexpr uint32_t kRowBytes = kMaxDeltaDim * 4;
  // These two have the three rows before a tile too.
  static constexpr uint32_t kInput = 0;  // BF16
  static constexpr uint32_t kWide = kInput + (kPast + kRows) * kRowBytes / 2;
  static constexpr uint32_t kValues = kWide + (kPast + kRows) * kRowBytes;
  static constexpr uint32_t kWork = kValues + kRows * kRowBytes;
  static constexpr uint32_t kFloatOutput = kWork + kRows * kRowBytes;
  static constexpr uint32_t kFloatInput = kFloatOutput;  // no stage has both
  static constexpr uint32_t kHalfOutput = kFloatOutput + kRows * kRowBytes;
  static constexpr uint32_t kWeights = kHalfOutput + kRows * kRowBytes / 2;
  static constexpr uint32_t kFactors = kWeights + kConvWidth * kRowBytes;  // two columns
  static_assert(kFactors + 2 * kRows * 4 <= kUnifiedBytes);

  template <typename T = float, int kRoom = kRows>
  static AICORE Tile<T, kRoom, kMaxDeltaDim> tile(uint32_t offset, int rows, int cols) {
    return tile_at<T, kRoom, kMaxDeltaDim>(offset, rows, cols);
  }
  static AICORE Tile<float, 1, kMaxDeltaDim> weights(int index, int cols) {
    return row_at<kMaxDeltaDim>(kWeights + index * kRowBytes, cols);
  }
  AICORE Matrix<bfloat16_t> projected() const {
    return {launch_.projected, launch_.projected_cols};
  }
  AICORE Matrix<bfloat16_t> history(int slot, int channel) const {
    return Matrix<bfloat16_t>{launch_.histories, launch_.channels}.at(int64_t{slot} * kPast,
                                                                      channel);
  }

  // kValues *= length / sqrt(factor * its squares + eps). It overwrites kWide and kWork.
  AICORE void normalize(int rows, int cols, float factor, float eps, float length) const {
    const auto values = tile(kValues, rows, cols);
    const auto factors = row_at<kRows>(kFactors, rows);
    const auto lengths = row_at<kRows>(kFactors + kRows * 4, rows);
    multiply(tile(kWork, rows, cols), values, values);
    sum_rows(column_at<kRows>(kFactors, rows), tile(kWork, rows, cols), tile(kWide, rows, cols));
    scale(factors, factors, factor);
    add_scalar(factors, factors, eps);
    square_root(factors, factors);
    fill(lengths, length);
    divide(factors, lengths, factors);
    scale_rows(values, values, column_at<kRows>(kFactors, rows));
  }

  // Heads are numbered through the queries', the keys' and the values'.
  AICORE void convolve_head(const DeltaSequence& sequence, int head) const {
    const int unit_heads = lesser(head, 2 * launch_.key_heads);
    const bool is_value = head >= 2 * launch_.key_heads;
    const int cols = is_value ? launch_.value_dim : launch_.key_dim;
    const int channel = unit_heads * launch_.key_dim + (head - unit_heads) * launch_.value_dim;
    const int end = sequence.first_row + sequence.rows;
    int next_write = sequence.first_write;
    for (int first = sequence.first_row; first < end; first += kRows) {
      const int rows = lesser(kRows, end - first);
      const auto values = tile(kValues, rows, cols);
      const auto work = tile(kWork, rows, cols);
      input_.acquire();
      load(tile<bfloat16_t, kPast>(kInput, kPast, cols),
           first == sequence.first_row ? history(sequence.read_slot, channel)
                                       : projected().at(first - kPast, channel));
      load(tile<bfloat16_t>(kInput + kPast * kRowBytes / 2, rows, cols),
           projected().at(first, channel));
      load(tile<float, kConvWidth>(kWeights, kConvWidth, cols),
           Matrix<float>{launch_.taps, launch_.channels}.at(0, channel));
      input_.publish();
      convert(tile<float, kPast + kRows>(kWide, kPast + rows, cols),
              tile<bfloat16_t, kPast + kRows>(kInput, kPast + rows, cols));
      for (int tap = 0; tap < kConvWidth; ++tap) {
        scale_cols(tap == 0 ? values : work, tile(kWide + tap * kRowBytes, rows, cols),
                   weights(tap, cols));
        if (tap > 0) add(values, values, work);
      }
      input_.release();

      for (; next_write < sequence.first_write + sequence.writes; ++next_write) {
        const auto write = read_entry<DeltaWrite>(launch_.write_table, next_write);
        if (write.row >= first + rows) break;
        const auto saved = tile<bfloat16_t, kPast>(kHalfOutput, kPast, cols);
        output_.acquire();
        convert(saved,
                tile<float, kPast>(kWide + (write.row - first + 1) * kRowBytes, kPast, cols));
        output_.publish();
        store(history(write.slot, channel), saved);
        output_.release();
      }

      sigmoid_divisor(work, values);
      divide(values, values, work);
      if (!is_value)
        normalize(rows, cols, 1.0F, 1e-6F, head < launch_.key_heads ? launch_.query_scale : 1.0F);
      output_.acquire();
      scale(tile(kFloatOutput, rows, cols), values, 1.0F);
      output_.publish();
      store(views_.mixed().at(first, channel), tile(kFloatOutput, rows, cols));
      output_.release();
    }
  }

  AICORE void find_gates(int first, int rows) const {
    const int heads = launch_.value_heads;
    const int b_offset = launch_.channels + heads * launch_.value_dim;
    const auto values = tile(kValues, rows, heads);
    const auto work = tile(kWork, rows, heads);
    const auto loaded = tile<bfloat16_t>(kInput, rows, heads);
    input_.acquire();
    load(loaded, projected().at(first, b_offset));
    input_.publish();
    convert(work, loaded);
    input_.release();
    sigmoid_divisor(work, work);
    fill(values, 1.0F);
    divide(values, values, work);
    store_gate(kBeta, first, rows);

    input_.acquire();
    load(loaded, projected().at(first, b_offset + heads));
    load(weights(0, heads), Matrix<float>{launch_.dt_bias, heads});
    load(weights(1, heads), Matrix<float>{launch_.decay_rate, heads});
    input_.publish();
    convert(values, loaded);
    repeat_row(work, weights(0, heads));
    add(values, values, work);
    // softplus(x) = max(x, 0) + log(1 + exp(-|x|))
    magnitude(work, values);
    sigmoid_divisor(work, work);
    logarithm(work, work);
    at_least(values, values, 0.0F);
    add(values, values, work);
    scale_cols(values, values, weights(1, heads));
    input_.release();
    store_gate(kLogDecay, first, rows);
    exponential(values, values);
    store_gate(kDecay, first, rows);
  }

  AICORE void store_gate(Gate gate, int first, int rows) const {
    const int heads = launch_.value_heads;
    const auto by_head = tile_at<float, kMaxDeltaDim, kRows>(kFloatOutput, heads, rows);
    output_.acquire();
    transpose(by_head, tile(kValues, rows, heads),
              tile_at<float, kMaxDeltaDim, kRows>(kWork, heads, rows));
    output_.publish();
    store(views_.gates(gate, 0, first), by_head);
    output_.release();
  }

  const DeltaLaunch& launch_;
  const DeltaViews views_;
  const Input input_{1};
  const Output output_{1};
};

}  // namespace sluice::ascend::kernels
