#pragma once

// How a GEMM is cut into tasks. Block b takes tasks b, b + blocks, and so on.

#include "backend/cuda/kernels/gemm.h"
#include "backend/cuda/kernels/math.cuh"

namespace sluice::cuda {

struct GemmTask {
  MatrixView matrix;
  int first_slab;
  int first_line;
  int lines;
  int first_entry;  // without groups, the first row
  int rows;
  int group;  // without groups, the split
  bool keeps_floats;
};

constexpr int dense_task_count(const Gemm& gemm) {
  return ceil_div(gemm.rows, gemm.shape.rows) * gemm.column_tiles * gemm.splits;
}

// Blocks that run together share a band of rows and a few slabs, which both stay in L2.
template <int kSlabs, int kRows>
__device__ GemmTask dense_task(const Gemm& gemm, int index) {
  constexpr int kBandTiles = 16;
  const int split = index % gemm.splits;
  index /= gemm.splits;
  const int band = index / (kBandTiles * gemm.column_tiles);
  index %= kBandTiles * gemm.column_tiles;
  const int band_tiles = min(kBandTiles, ceil_div(gemm.rows, kRows) - band * kBandTiles);
  const int first_row = (band * kBandTiles + index % band_tiles) * kRows;

  // The last parts come first: a layer's few BF16 outputs stand there, and take the longest.
  int column_tile = gemm.column_tiles - 1 - index / band_tiles;
  int part = 0;
  for (; column_tile >= ceil_div(gemm.parts[part].slabs(), kSlabs); ++part)
    column_tile -= ceil_div(gemm.parts[part].slabs(), kSlabs);
  const MatrixView& matrix = gemm.parts[part];
  const int first_line = matrix.lines * split / gemm.splits;
  return {.matrix = matrix,
          .first_slab = column_tile * kSlabs,
          .first_line = first_line,
          .lines = matrix.lines * (split + 1) / gemm.splits - first_line,
          .first_entry = first_row,
          .rows = min(kRows, gemm.rows - first_row),
          .group = split,
          .keeps_floats = false};
}

template <int kSlabs, int kRows, typename Visit>
__device__ void for_each_task(const Gemm& gemm, Visit visit) {
  const auto blocks = static_cast<int>(gridDim.x);
  const bool grouped = gemm.groups != nullptr;
  const int count = grouped ? gemm.group_capacity * gemm.column_tiles : dense_task_count(gemm);
  for (auto index = static_cast<int>(blockIdx.x); index < count; index += blocks) {
    GemmTask task;
    if (grouped) {
      // Read before it is known to exist, so that the two reads overlap.
      const RowGroup group = gemm.groups[index / gemm.column_tiles];
      if (index >= *gemm.group_count * gemm.column_tiles) return;
      task = {.matrix = group.matrix,
              .first_slab = index % gemm.column_tiles * kSlabs,
              .first_line = 0,
              .lines = group.matrix.lines,
              .first_entry = group.first_entry,
              .rows = group.rows,
              .group = index / gemm.column_tiles,
              .keeps_floats = group.keeps_floats};
      if (task.first_slab >= task.matrix.slabs()) continue;
    } else {
      task = dense_task<kSlabs, kRows>(gemm, index);
    }
    visit(task);
  }
}

__device__ inline int entry_of(const Gemm& gemm, const GemmTask& task, int row) {
  return gemm.groups != nullptr ? gemm.entries[task.first_entry + row] : task.first_entry + row;
}

// All that the multiplying warps need to know of a task. One with no rows ends their work.
template <int kRows>
struct alignas(16) TaskNote {
  char* results[kRows];
  float scales[kRows];
  GemmTask task;
};

}  // namespace sluice::cuda
