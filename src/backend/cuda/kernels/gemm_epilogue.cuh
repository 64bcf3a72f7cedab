#pragma once

// From a thread's sums to memory. The arithmetic is spelled out, so every shape gives the same
// bits.

#include "backend/cuda/kernels/gemm_tasks.cuh"
#include "backend/cuda/kernels/tensor_cores.cuh"

namespace sluice::cuda {

// A thread's share of a slab is this output and the next.
__device__ inline int first_output_in(int slab) {
  return slab * kTileRows + warp_index() % 4 * 16 + lane_index() / 4 * 2;
}

__device__ inline float2 load_pair(const MatrixView& matrix, const float* vector, int slab) {
  const bool exists = vector != nullptr && slab < matrix.slabs();
  return exists ? load_as<float2>(vector + first_output_in(slab)) : make_float2(0, 0);
}

// Calls store(whether it exists, its address, the first output's value, the second's) for each of
// the thread's rows in each slab. Slab s starts `slab_bytes` x s after `offset` in the row's
// result.
template <int kSlabs, int kSums, typename Store>
__device__ void for_each_result(const float (&sums)[kSlabs][kSums], const TaskNote<2 * kSums>& note,
                                int slabs, int offset, int slab_bytes, Store store) {
  const int rows = note.task.rows;
#pragma unroll
  for (int i = 0; i < kSums; i += 4) {
    if (i % 16 == 0 && i > 0 && 2 * i >= rows) return;
    const int row = right_row_of(i);
    char* const results[] = {note.results[row], note.results[row + 1]};
#pragma unroll
    for (int j = 0; j < 2 * kSlabs; ++j) {
      const float* pair = &sums[j / 2][i + j % 2];
      char* const address = in_global_memory(results[j % 2] + offset) + j / 2 * slab_bytes;
      store(row + j % 2 < rows && j / 2 < slabs, address, pair[0], pair[2]);
    }
  }
}

template <int kSlabs, int kSums>
__device__ void dequantize(const Gemm& gemm, float (&sums)[kSlabs][kSums],
                           const TaskNote<2 * kSums>& note, int first_slab,
                           const float2 (&scales)[kSlabs]) {
  const MatrixView& matrix = note.task.matrix;
  const bool takes_bias = gemm.splits == 1 || note.task.group == 0;
  float output_scales[kSlabs][2];
  float biases[kSlabs][2];
  for (int slab = 0; slab < kSlabs; ++slab) {
    const float2 bias = load_pair(matrix, takes_bias ? matrix.bias : nullptr, first_slab + slab);
    for (int h = 0; h < 2; ++h) {
      output_scales[slab][h] = gemm.scale * (h == 0 ? scales[slab].x : scales[slab].y);
      biases[slab][h] = gemm.scale * (h == 0 ? bias.x : bias.y);
    }
  }
#pragma unroll
  for (int i = 0; i < kSums; i += 4) {
    const auto row_scales = load_as<float2>(&note.scales[right_row_of(i)]);
#pragma unroll
    for (int j = 0; j < 4 * kSlabs; ++j) {
      float& sum = sums[j / 4][i + j % 4];
      sum = fmaf(sum * output_scales[j / 4][j / 2 % 2], j % 2 == 0 ? row_scales.x : row_scales.y,
                 biases[j / 4][j / 2 % 2]);
    }
  }
}

// A matrix of odd size or place. Its outputs are stored one at a time.
template <int kSlabs, int kSums>
__device__ void store_singly(const Gemm& gemm, const float (&sums)[kSlabs][kSums],
                             const TaskNote<2 * kSums>& note, int first_output) {
  const MatrixView& matrix = note.task.matrix;
  const bool floats = gemm.epilogue == Epilogue::kF32;
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    const int output = first_output + which;
    const int bytes = floats ? 4 : 2;
    for_each_result(sums, note, ceil_div(matrix.outputs - output, kTileRows),
                    (matrix.first_column + output) * bytes, kTileRows * bytes,
                    [&](bool exists, char* address, float first, float second) {
                      const float value = which == 0 ? first : second;
                      if (exists && floats) store_as(address, value);
                      if (exists && !floats) store_as(address, narrow(value));
                    });
  }
}

template <int kSlabs, int kSums>
__device__ void store_sums(const Gemm& gemm, float (&sums)[kSlabs][kSums],
                           const TaskNote<2 * kSums>& note, int first_slab,
                           const float2 (&scales)[kSlabs]) {
  const MatrixView& matrix = note.task.matrix;
  if (first_slab >= matrix.slabs()) return;
  dequantize(gemm, sums, note, first_slab, scales);

  const int first_output = first_output_in(first_slab);
  const int column = matrix.first_column + first_output;
  // Each pair of outputs takes `pair_bytes` of the result.
  const auto store_pairs = [&](int pair_bytes, auto encode) {
    for_each_result(sums, note, ceil_div(matrix.outputs - first_output, kTileRows),
                    column / 2 * pair_bytes, kTileRows / 2 * pair_bytes,
                    [&](bool exists, char* address, float first, float second) {
                      const auto encoded = encode(first, second);
                      if (exists) store_as(address, encoded);
                    });
  };
  if (gemm.epilogue == Epilogue::kSwiglu && note.task.keeps_floats) {
    store_pairs(4, [](float gate, float up) { return silu(gate) * up; });
  } else if (gemm.epilogue == Epilogue::kSwiglu) {
    store_pairs(2, [](float gate, float up) { return narrow(silu(gate) * up); });
  } else if ((matrix.first_column | matrix.outputs) % 2 != 0) {
    store_singly(gemm, sums, note, first_output);
  } else if (gemm.epilogue == Epilogue::kF32) {
    store_pairs(8, [](float first, float second) { return make_float2(first, second); });
  } else {
    store_pairs(4, [](float first, float second) { return narrow_pair(first, second); });
  }
}

}  // namespace sluice::cuda
