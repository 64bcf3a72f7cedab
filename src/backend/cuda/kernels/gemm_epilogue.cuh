#pragma once

// From a thread's sums to memory. The arithmetic is spelled out, so every shape gives the same
// bits.

#include "backend/cuda/kernels/gemm_tasks.cuh"

namespace sluice::cuda {

// A thread's share of a slab is this output and the next.
__device__ inline int first_output_in(int slab) {
  return slab * kTileRows + warp_index() % 4 * 16 + lane_index() / 4 * 2;
}

__device__ inline float2 load_pair(const MatrixView& matrix, const float* vector, int slab) {
  const bool exists = vector != nullptr && slab < matrix.slabs();
  return exists ? load_as<float2>(vector + first_output_in(slab)) : make_float2(0, 0);
}

// Calls store(the row's result, the first output's value, the second's) for each row of the thread.
template <int kSums, typename Store>
__device__ void for_each_result(const float (&sums)[kSums], const TaskNote<2 * kSums>& note,
                                float2 scales, float2 bias, Store store) {
  const int rows = note.task.rows;
#pragma unroll
  for (int i = 0; i < kSums / 2; ++i) {
    const int row = i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
    const int sum = i / 2 * 4 + i % 2;
    const float row_scale = note.scales[row];
    char* const result = note.results[row];
    const float first = fmaf(sums[sum] * scales.x, row_scale, bias.x);
    const float second = fmaf(sums[sum + 2] * scales.y, row_scale, bias.y);
    if (row < rows) store(result, first, second);
  }
}

template <int kSums>
__device__ void store_sums(const Gemm& gemm, const float (&sums)[kSums],
                           const TaskNote<2 * kSums>& note, int slab, float2 scales) {
  const MatrixView& matrix = note.task.matrix;
  const int first_output = first_output_in(slab);
  if (first_output >= matrix.outputs) return;
  const bool takes_bias = gemm.splits == 1 || note.task.group == 0;
  const float2 bias = load_pair(matrix, takes_bias ? matrix.bias : nullptr, slab);
  const auto each = [&](auto store) {
    for_each_result(sums, note, make_float2(scales.x * gemm.scale, scales.y * gemm.scale),
                    make_float2(bias.x * gemm.scale, bias.y * gemm.scale), store);
  };

  const int column = matrix.first_column + first_output;
  if (gemm.epilogue == Epilogue::kSwiglu) {
    const bool requantize = note.task.requantize;
    each([&](char* row, float gate, float up) {
      const float value = silu(gate) * up;
      requantize ? store_as(row + column / 2 * 4, value) : store_as(row + column, narrow(value));
    });
    return;
  }
  const bool floats = gemm.epilogue == Epilogue::kF32;
  const bool both = first_output + 1 < matrix.outputs;
  const int offset = column * (floats ? 4 : 2);
  if (both && column % 2 == 0) {
    each([&](char* row, float first, float second) {
      floats ? store_as(row + offset, make_float2(first, second))
             : store_as(row + offset, narrow_pair(first, second));
    });
  } else {
    each([&](char* row, float first, float second) {
      floats ? store_as(row + offset, first) : store_as(row + offset, narrow(first));
      if (both)
        floats ? store_as(row + offset + 4, second) : store_as(row + offset + 2, narrow(second));
    });
  }
}

// Encodes a finished group's FP32 rows, which other blocks have just written. A warp takes several
// rows at once, since each costs a trip to L2, and keeps their first columns in registers.
template <int kAtOnce, int kRows>
__device__ void requantize_group(const Gemm& gemm, const TaskNote<kRows>& note, int warps) {
  constexpr int kStride = 4 * kWarp;
  constexpr int kKept = 4;
  const int rows = note.task.rows;
  const int cols = note.task.matrix.outputs / 2;
  const int first_col = 4 * lane_index();
  const auto load = [&](int row, int col) {
    const auto* source = reinterpret_cast<const float4*>(note.results[min(row, rows - 1)]);
    return col < cols ? __ldcg(source + col / 4) : make_float4(0, 0, 0, 0);
  };
  const auto peak_of = [](const float4& four) {
    return max(max(magnitude_bits(four.x), magnitude_bits(four.y)),
               max(magnitude_bits(four.z), magnitude_bits(four.w)));
  };

  for (int first_row = warp_index(); first_row < rows; first_row += kAtOnce * warps) {
    float4 kept[kAtOnce][kKept];
#pragma unroll
    for (int i = 0; i < kAtOnce * kKept; ++i)
      kept[i / kKept][i % kKept] =
          load(first_row + i / kKept * warps, first_col + i % kKept * kStride);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int row = first_row + i * warps;
      if (row >= rows) break;
      uint32_t peak = 0;
      for (const float4& four : kept[i]) peak = max(peak, peak_of(four));
      for (int col = first_col + kKept * kStride; col < cols; col += kStride)
        peak = max(peak, peak_of(load(row, col)));

      const Quantizer quantizer(__reduce_max_sync(kAllLanes, peak));
      int8_t* const codes = gemm.hidden.codes[note.entries[row]];
      const auto encode = [&](int col, const float4& four) {
        if (col < cols) store_as(codes + col, quantizer.codes(four.x, four.y, four.z, four.w));
      };
      for (int j = 0; j < kKept; ++j) encode(first_col + j * kStride, kept[i][j]);
      for (int col = first_col + kKept * kStride; col < cols; col += kStride)
        encode(col, load(row, col));
      if (lane_index() == 0) gemm.hidden.scales[note.entries[row]] = quantizer.scale;
    }
  }
}

}  // namespace sluice::cuda
