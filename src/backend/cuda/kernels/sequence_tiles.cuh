#pragma once

// Cuts each sequence of a step into tiles with no table, so that a launch depends only on the
// step's counts. A row has `per_row` items and a tile `per_tile`. Some tiles are empty.

#include "backend/cuda/kernels/math.cuh"

namespace sluice::cuda {

constexpr int sequence_tile_count(const StepView& step, int per_row, int per_tile) {
  return ceil_div(step.rows * per_row, per_tile) + step.sequences - 1;
}

struct SequenceTile {
  SequenceInfo sequence;
  int first_item;  // of the sequence
};

__device__ inline SequenceTile find_tile(const StepView& step, int per_row, int per_tile,
                                         int tile) {
  const auto first_tile_of = [&](int sequence) {
    return step.sequence_info[sequence].first_row * per_row / per_tile + sequence;
  };
  int low = 0;
  for (int high = step.sequences; high - low > 1;) {
    const int middle = (low + high) / 2;
    (first_tile_of(middle) <= tile ? low : high) = middle;
  }
  return {step.sequence_info[low], (tile - first_tile_of(low)) * per_tile};
}

}  // namespace sluice::cuda
