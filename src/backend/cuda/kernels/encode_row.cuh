#pragma once

// The end of every kernel whose output feeds a matrix. A block makes one row in shared memory.

#include <algorithm>

#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/math.cuh"

namespace sluice::cuda {

inline constexpr int kMaxRowThreads = 512;

// With few rows, more threads shorten each one's chain of loads.
inline Grid row_grid(const Gpu& gpu, int rows, int cols, int extra_shared_bytes = 0) {
  const int limit = rows > 2 * gpu.multiprocessors ? kMaxRowThreads / 2 : kMaxRowThreads;
  return {.blocks = dim3(rows),
          .threads = std::min(limit, round_up(padded_cols(cols) / kOctet, kWarp)),
          .shared_bytes = padded_cols(cols) * 2 + extra_shared_bytes};
}

__device__ inline Bf16* staged_row() { return reinterpret_cast<Bf16*>(ptx::dynamic_shared()); }

template <typename Visit>
__device__ void for_each_octet(int cols, Visit visit) {
  for (int col = thread_index() * kOctet; col < cols; col += block_threads() * kOctet) visit(col);
}

// Every thread calls it, after writing its part of `staged_row`.
__device__ inline void encode_staged_row(const EncodedRows& out, int row) {
  Bf16* const staged = staged_row();
  const int stride = out.values.stride();
  for (int col = out.values.cols + thread_index(); col < stride; col += block_threads())
    staged[col] = 0;
  __syncthreads();

  uint32_t peak = 0;
  for_each_octet(stride, [&](int col) {
    const auto packed = load_as<uint4>(staged + col);
    store_as(out.values[row] + col, packed);
    Octet values;
    widen(packed, values);
    for (const float value : values) peak = max(peak, magnitude_bits(value));
  });
  const Quantizer quantizer(block_reduce(peak, Max()));
  for_each_octet(stride, [&](int col) {
    Octet x;
    widen(load_as<uint4>(staged + col), x);
    store_as(out.codes[row] + col, make_uint2(quantizer.codes(x[0], x[1], x[2], x[3]),
                                              quantizer.codes(x[4], x[5], x[6], x[7])));
  });
  if (thread_index() == 0) out.scales[row] = quantizer.scale;
}

}  // namespace sluice::cuda
