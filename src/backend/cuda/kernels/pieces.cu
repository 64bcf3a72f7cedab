#include "backend/cuda/kernels/encode_row.cuh"
#include "backend/cuda/kernels/pieces.h"

namespace sluice::cuda {
namespace {

// A piece may begin at any column, so values move singly.
template <typename T>
__device__ void assemble_row(const Pieces& pieces, int row, T* out) {
  for (int index = 0; index < pieces.count; ++index) {
    const Pieces::Source& source = pieces.sources[index];
    if (row < source.first_row || row >= source.end_row) continue;
    const Rows<const T> rows = {static_cast<const T*>(source.data), source.cols};
    const T* __restrict__ from = rows[row - source.first_row];
    T* __restrict__ to = out + source.first_col;
    const int stride = block_threads() * static_cast<int>(gridDim.y);
    for (int col = static_cast<int>(blockIdx.y) * block_threads() + thread_index();
         col < source.cols; col += stride)
      to[col] = from[col];
  }
}

template <typename T>
__global__ void __launch_bounds__(kMaxRowThreads)
    place_kernel(const __grid_constant__ Pieces pieces, Rows<T> out) {
  await_inputs();
  assemble_row(pieces, static_cast<int>(blockIdx.x), out[blockIdx.x]);
}

__global__ void __launch_bounds__(kMaxRowThreads)
    place_and_encode_kernel(const __grid_constant__ Pieces pieces, EncodedRows out) {
  await_inputs();
  assemble_row(pieces, static_cast<int>(blockIdx.x), staged_row());
  encode_staged_row(out, static_cast<int>(blockIdx.x));
}

template <typename T>
void place_plainly(const Gpu& gpu, const Pieces& pieces, int rows, Rows<T> out) {
  constexpr int kColsPerBlock = 8192;  // a row of logits takes several
  if (rows == 0) return;
  const Grid grid = {.blocks = dim3(rows, ceil_div(out.cols, kColsPerBlock)),
                     .threads = std::min(out.stride(), kMaxRowThreads)};
  launch(gpu, place_kernel<T>, grid, pieces, out);
}

}  // namespace

void place_pieces(const Gpu& gpu, const Pieces& pieces, int rows, Rows<float> out) {
  place_plainly(gpu, pieces, rows, out);
}

void place_pieces(const Gpu& gpu, const Pieces& pieces, int rows, Rows<Bf16> out) {
  place_plainly(gpu, pieces, rows, out);
}

void place_pieces(const Gpu& gpu, const Pieces& pieces, int rows, const EncodedRows& out) {
  if (rows == 0) return;
  launch(gpu, place_and_encode_kernel, row_grid(gpu, rows, out.values.cols), pieces, out);
}

}  // namespace sluice::cuda
