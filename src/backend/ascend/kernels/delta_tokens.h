#pragma once

// The delta rule in its recurrent form. The values' dimensions evolve on their own, so a task keeps
// 64 rows of a head's transposed state in the unified buffer.

#include "backend/ascend/kernels/delta_views.h"
#include "backend/ascend/kernels/vector.h"

namespace sluice::ascend::kernels {

class TokenScan {
 public:
  AICORE explicit TokenScan(const DeltaLaunch& launch) : launch_(launch), views_(launch) {}

  AICORE void run() const {
    Turns turns(vector_index(), vector_cores());
    const int strips = blocks_of(launch_.value_dim, kStripRows);
    for (int index = 0; index < launch_.sequences; ++index) {
      const auto sequence = read_entry<DeltaSequence>(launch_.sequence_table, index);
      const int tasks = sequence.chunks > 0 ? 0 : launch_.value_heads * strips;
      for (int task = turns.first_of(tasks); task < tasks; task += vector_cores())
        scan_strip(sequence, task / strips, task % strips * kStripRows);
    }
  }

 private:
  static constexpr int kStripRows = 64;
  static constexpr uint32_t kStripBytes = kStripRows * kMaxDeltaDim * 4;
  static constexpr uint32_t kStateInput = 0;
  static constexpr uint32_t kState = kStateInput + kStripBytes;
  static constexpr uint32_t kWork = kState + kStripBytes;
  static constexpr uint32_t kSpare = kWork + kStripBytes;
  static constexpr uint32_t kStateOutput = kSpare + kStripBytes;
  static constexpr uint32_t kQuery = kStateOutput + kStripBytes;
  static constexpr uint32_t kKey = kQuery + kMaxDeltaDim * 4;
  static constexpr uint32_t kValue = kKey + kMaxDeltaDim * 4;
  static constexpr uint32_t kDelta = kValue + kStripRows * 4;
  static constexpr uint32_t kResult = kDelta + kStripRows * 4;
  static_assert(kResult + kStripRows * 4 <= kUnifiedBytes);

  AICORE auto strip(uint32_t offset, int dims) const {
    return tile_at<float, kStripRows, kMaxDeltaDim>(offset, dims, launch_.key_dim);
  }

  AICORE float gate(Gate which, int head, int row) const {
    const Address address = views_.gates(which, head, row).address;
    refresh(address, sizeof(float));
    return read_global<float>(address);
  }

  AICORE void scan_strip(const DeltaSequence& sequence, int head, int first_dim) const {
    const int dims = lesser(kStripRows, launch_.value_dim - first_dim);
    const auto state = strip(kState, dims);
    const auto work = strip(kWork, dims);
    const auto query = row_at<kMaxDeltaDim>(kQuery, launch_.key_dim);
    const auto key = row_at<kMaxDeltaDim>(kKey, launch_.key_dim);
    const auto value = row_at<kStripRows>(kValue, dims);
    const auto delta = row_at<kStripRows>(kDelta, dims);
    int next_write = sequence.first_write;
    for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
      const bool is_first = row == sequence.first_row;
      input_.acquire();
      if (is_first)
        load(strip(kStateInput, dims), views_.state(sequence.read_slot, head).at(first_dim));
      load(query, views_.queries(row, head));
      load(key, views_.keys(row, head));
      load(value, views_.values(row, head).at(0, first_dim));
      input_.publish();
      scale(state, is_first ? strip(kStateInput, dims) : state, gate(kDecay, head, row));
      scale_cols(work, state, key);
      sum_rows(column_at<kStripRows>(kDelta, dims), work, strip(kSpare, dims));
      subtract(delta, value, delta);
      scale(delta, delta, gate(kBeta, head, row));
      repeat_row(work, key);
      scale_rows(work, work, column_at<kStripRows>(kDelta, dims));
      add(state, state, work);
      scale_cols(work, state, query);
      input_.release();

      const auto write = read_entry<DeltaWrite>(launch_.write_table, next_write);
      output_.acquire();
      sum_rows(column_at<kStripRows>(kResult, dims), work, strip(kSpare, dims));
      if (write.row == row) scale(strip(kStateOutput, dims), state, 1.0F);
      output_.publish();
      store(views_.results(row, head).at(0, first_dim), row_at<kStripRows>(kResult, dims));
      if (write.row == row) {
        store(views_.state(write.slot, head).at(first_dim), strip(kStateOutput, dims));
        ++next_write;
      }
      output_.release();
    }
  }

  const DeltaLaunch& launch_;
  const DeltaViews views_;
  const Input input_{1};
  const Output output_{1};
};

}  // namespace sluice::ascend::kernels
