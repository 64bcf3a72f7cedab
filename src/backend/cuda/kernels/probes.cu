#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/probes.h"
#include "backend/cuda/kernels/tensor_cores.cuh"

namespace sluice::cuda {
namespace {

constexpr int kProbeThreads = 2 * kWarpgroup;
constexpr int kOperandBytes = 4 * kTileBytes;

// Zeros draw less power, and so run faster than real data. As BF16, these are near one.
__device__ uint32_t noise(uint32_t index) {
  const uint32_t mixed = (index * 0x9E3779B9 ^ index >> 7) * 0x85EBCA6B;
  return (mixed & 0x80FF80FF) | 0x3F003F00;
}

__global__ void identify_kernel(bool* is_hopper) { *is_hopper = ptx::on_hopper(); }

__global__ void fill_kernel(uint32_t* words, int64_t count) {
  ptx::await_prior_kernels();
  for (int64_t i = blockIdx.x * kProbeThreads + thread_index(); i < count;
       i += gridDim.x * kProbeThreads)
    words[i] = noise(static_cast<uint32_t>(i));
}

__global__ void read_kernel(const uint4* chunks, int64_t count, float* sink) {
  ptx::await_prior_kernels();
  uint32_t folded = 0;
#pragma unroll 8
  for (int64_t i = blockIdx.x * kProbeThreads + thread_index(); i < count;
       i += gridDim.x * kProbeThreads) {
    const uint4 chunk = chunks[i];
    folded ^= chunk.x ^ chunk.y ^ chunk.z ^ chunk.w;
  }
  if (folded == 1) *sink = 0;
}

template <typename T>
__global__ void __launch_bounds__(kProbeThreads) multiply_kernel(int rounds, float* sink) {
  char* const tiles = ptx::dynamic_shared();
  for (int word = thread_index(); word < kOperandBytes / 4; word += kProbeThreads)
    store_as(tiles + 4 * word, noise(word));
  ptx::fence_async_proxy();
  __syncthreads();
  ptx::await_prior_kernels();

  T sums[2][64] = {};
  for (int round = 0; round < rounds; ++round) {
    begin_products(sums);
    add_product(sums[0], tiles, tiles + 2 * kTileBytes);
    add_product(sums[1], tiles + kTileBytes, tiles + 2 * kTileBytes);
    commit_products();
    await_products<1>(sums);
  }
  await_products<0>(sums);
  if (sums[0][0] == 1 && sums[1][0] == 1) *sink = 0;
}

Grid filling_grid(const Gpu& gpu) {
  return {.blocks = dim3(8 * gpu.multiprocessors), .threads = kProbeThreads};
}

}  // namespace

// The driver may have picked code for another architecture than the GPU's, so the code is asked.
bool runs_hopper_code() {
  const PinnedMemory answer(sizeof(bool));
  launch({}, identify_kernel, {.blocks = dim3(1), .threads = 1}, answer.data<bool>());
  check(cudaStreamSynchronize(nullptr), "running a kernel");
  return *answer.data<bool>();
}

void fill_with_noise(const Gpu& gpu, void* memory, int64_t bytes) {
  launch(gpu, fill_kernel, filling_grid(gpu), static_cast<uint32_t*>(memory), bytes / 4);
}

void read_memory(const Gpu& gpu, const void* memory, int64_t bytes, float* sink) {
  launch(gpu, read_kernel, filling_grid(gpu), static_cast<const uint4*>(memory), bytes / 16, sink);
}

double multiply_tiles(const Gpu& gpu, bool int8, float* sink) {
  const Grid grid = {
      .blocks = dim3(gpu.multiprocessors), .threads = kProbeThreads, .shared_bytes = kOperandBytes};
  const int rounds = 8 * gpu.multiprocessors;  // so that a small device is not kept for long
  launch(gpu, int8 ? multiply_kernel<int32_t> : multiply_kernel<float>, grid, rounds, sink);
  const double per_round = 2.0 * 256 * 128 * (int8 ? kLineBytes : kLineBytes / 2);
  return per_round * rounds * gpu.multiprocessors;
}

}  // namespace sluice::cuda
