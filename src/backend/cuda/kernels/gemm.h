#pragma once

#include "backend/cuda/kernels/limits.h"
#include "backend/cuda/kernels/views.h"

namespace sluice::cuda {

// What one block computes at a time: this many outputs for this many rows.
struct GemmShape {
  int outputs = 0;
  int rows = 0;

  bool operator==(const GemmShape&) const = default;
};

// The first two stream weights at the memory's pace; the last keeps the tensor cores busy. Each
// adds along K in the same order, so a row's result does not depend on the shape.
inline constexpr GemmShape kGemmShapes[] = {{64, 16}, {64, 32}, {128, 64}, {128, 128}, {256, 128}};

inline constexpr int kMaxLinearParts = 6;

enum class Epilogue {
  kBf16,
  kF32,
  kSwiglu,  // the matrix's outputs alternate between gate and up
};

// At most one shape's rows, which all meet the same expert.
struct RowGroup {
  MatrixView matrix;
  int first_entry = 0;
  int rows = 0;
  bool keeps_floats = false;  // after SwiGLU, to be quantised for an INT8 down matrix
};

// Either every row meets every part, or `groups` says which rows meet which matrix.
struct Gemm {
  GemmShape shape;
  EncodedRows in;

  int rows = 0;
  MatrixView parts[kMaxLinearParts];
  int splits = 1;  // of K. Split s leaves its share in the result's rows from s x `rows`.

  const RowGroup* groups = nullptr;
  const int* group_count = nullptr;
  int group_capacity = 0;
  const int* entries = nullptr;  // each names a row of the result
  int entries_per_row = 1;       // entry e reads row e / entries_per_row

  int column_tiles = 0;  // of all parts together, or of the widest group

  bool reads_weights_once = false;  // then they need not push all else out of L2

  Epilogue epilogue = Epilogue::kBf16;
  float scale = 1;
  // Entry e is row e % entries_per_result of result e / entries_per_result, on any rank.
  void* results[kMaxCudaRanks] = {};
  int entries_per_result = INT32_MAX;
  int result_cols = 0;

  // kSwiglu writes BF16 here, or FP32 to the result for a group that keeps floats.
  Rows<Bf16> hidden;
};

void run_gemm(const Gpu& gpu, const Gemm& gemm);

// Only Hopper can move registers to the warps that multiply, and 99 KB of shared memory holds too
// few stages of 128 rows.
constexpr GemmShape largest_gemm_shape(const Gpu& gpu) {
  return {gpu.hopper ? 256 : 128, gpu.shared_bytes > 140 << 10 ? 128 : 64};
}

}  // namespace sluice::cuda
