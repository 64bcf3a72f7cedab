#pragma once

// Products of tiles in shared memory, by a warpgroup of four warps: wgmma on Hopper, and ldmatrix
// with mma elsewhere. The left tile has 64 rows and the right one N. Lane 4g + t of warp w holds
// sums[4j + 2h + i] for left row 16w + 8h + g and right row 8j + 2t + i.

#include "backend/cuda/kernels/math.cuh"
#include "backend/cuda/kernels/wgmma.cuh"

namespace sluice::cuda {

inline constexpr int kWarpgroup = 4 * kWarp;
inline constexpr int kStepBytes = 32;  // of a line, per instruction
inline constexpr int kStepsPerLine = kLineBytes / kStepBytes;

// wgmma's name for a step of a tile: the address, 1024 bytes per eight rows, a 128-byte swizzle.
__device__ inline uint64_t describe(const char* tile, int step) {
  constexpr uint64_t kLayout = 1ULL << 62 | (1024ULL >> 4) << 32;
  const uint32_t address = (ptx::shared_address(tile) & 0x3FFFF) >> 4;
  return kLayout | (address + (1U << 16) + step * (kStepBytes >> 4));
}

template <Half kHalf, typename T, int kSums>
__device__ void add_step_by_warp(T (&sums)[kSums], const uint32_t (&left)[4], const char* right,
                                 int step) {
  const int lane = lane_index();
#pragma unroll
  for (int first = 0; first < 2 * kSums; first += 16) {
    uint32_t fragment[4];
    ptx::load_matrices(fragment,
                       right + offset_in_tile(first + lane / 16 * 8 + lane % 8,
                                              step * kStepBytes + lane / 8 % 2 * kChunkBytes));
    ptx::mma<kHalf>(sums + first / 2, left, fragment[0], fragment[1]);
    ptx::mma<kHalf>(sums + first / 2 + 4, left, fragment[2], fragment[3]);
  }
}

// Starts sums += left x right^T. It stands between `begin_products` and `commit_products`.
template <Half kHalf = Half::kBf16, typename T, int kSums>
__device__ void add_product(T (&sums)[kSums], const char* left, const char* right) {
#pragma unroll
  for (int step = 0; step < kStepsPerLine; ++step) {
    if (ptx::on_hopper()) {
      ptx::wgmma<kHalf>(sums, describe(left, step), describe(right, step));
    } else {
      uint32_t fragment[4];
      ptx::load_matrices(
          fragment, left + offset_in_tile(warp_index() % 4 * 16 + lane_index() % 16,
                                          step * kStepBytes + lane_index() / 16 * kChunkBytes));
      add_step_by_warp<kHalf>(sums, fragment, right, step);
    }
  }
}

// A tile of sums, rounded to be the left of another product. value(i) stands for sums[i].
using LeftTile = uint32_t[kStepsPerLine][4];

template <Half kHalf = Half::kBf16, typename Value>
__device__ void make_left_tile(LeftTile& tile, Value value) {
#pragma unroll
  for (int i = 0; i < 32; i += 2)
    tile[i / 8][i / 2 % 4] = narrow_pair<kHalf>(value(i), value(i + 1));
}

// The rows of the left and of the right tile that a thread's sums[i] belongs to.
__device__ inline int left_row_of(int i) {
  return warp_index() % 4 * 16 + i / 2 % 2 * 8 + lane_index() / 4;
}
__device__ inline int right_row_of(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }

// As above, with the left tile in registers.
template <Half kHalf = Half::kBf16>
__device__ void add_product(float (&sums)[32], const LeftTile& left, const char* right) {
#pragma unroll
  for (int step = 0; step < kStepsPerLine; ++step) {
    if (ptx::on_hopper()) {
      ptx::wgmma<kHalf>(sums, left[step], describe(right, step));
    } else {
      add_step_by_warp<kHalf>(sums, left[step], right, step);
    }
  }
}

template <typename T, int kTiles, int kSums>
__device__ void pin_all(T (&sums)[kTiles][kSums]) {
#pragma unroll
  for (auto& tile : sums) {
#pragma unroll
    for (T& sum : tile) ptx::pin(sum);
  }
}

template <typename Sums>
__device__ void begin_products(Sums& sums) {
  pin_all(sums);
  if (ptx::on_hopper()) ptx::wgmma_fence();
}

__device__ inline void commit_products() {
  if (ptx::on_hopper()) ptx::wgmma_commit();
}

// Afterwards this warp reads no tiles but those of its last `kPending` commits.
template <int kPending, typename Sums>
__device__ void await_products(Sums& sums) {
  if (ptx::on_hopper()) {
    ptx::wgmma_wait<kPending>();
  } else {
    __syncwarp();
  }
  pin_all(sums);
}

// A place in a ring of buffers in shared memory, with the parity of its barriers' present phase.
struct RingCursor {
  __device__ void advance(int size) {
    if (++index == size) {
      index = 0;
      parity ^= 1;
    }
  }

  int index = 0;
  int parity = 0;
};

// What one call of `fetch_tiles` counts for on its barrier.
__device__ inline int arrivals_per_fetch() { return ptx::on_hopper() ? 1 : kWarp; }

// One warp starts to copy `count` runs of `bytes`, `stride` apart, to consecutive shared memory.
__device__ inline void fetch_tiles(char* shared, const char* global, int bytes, int count,
                                   int64_t stride, uint64_t* landed, bool read_once = false) {
  if (ptx::on_hopper()) {
    if (lane_index() == 0) {
      ptx::barrier_arrive_expecting(landed, count * bytes);
#pragma unroll 1
      for (int run = 0; run < count; ++run)
        ptx::copy_bulk(shared + run * bytes, global + run * stride, bytes, landed, read_once);
    }
    __syncwarp();
  } else {
    for (int run = 0; run < count; ++run) {
      for (int byte = lane_index() * kChunkBytes; byte < bytes; byte += kWarp * kChunkBytes)
        ptx::copy_async(shared + run * bytes + byte, global + run * stride + byte);
    }
    ptx::barrier_arrive_after_copies(landed);
  }
}

}  // namespace sluice::cuda
