#pragma once

#include <cuda_runtime.h>

#include "backend/cuda/kernels/ptx.cuh"
#include "backend/cuda/kernels/views.h"
#include "backend/cuda/runtime.h"

namespace sluice::cuda {

struct Grid {
  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;
};

// On Hopper a kernel starts while those before it still run, which hides its launch and lets it
// fetch weights. Until `ptx::await_prior_kernels` it must write nothing, and read nothing that any
// earlier kernel of the step writes.
template <typename... Params, typename... Args>
void launch(const Gpu& gpu, void (*kernel)(Params...), const Grid& grid, const Args&... args) {
  constexpr int kNeedsConsent = 47 << 10;
  if (grid.shared_bytes > kNeedsConsent) {
    check(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, gpu.shared_bytes),
        "reserving shared memory");
  }
  // Kernels can share a multiprocessor only if they divide its cache alike.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100),
        "loading a kernel");
  cudaLaunchAttribute overlap = {};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = grid.blocks;
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = gpu.stream;
  config.attrs = &overlap;
  config.numAttrs = gpu.overlaps_launches ? 1 : 0;
  check(cudaLaunchKernelEx(&config, kernel, args...), "launching a kernel");
}

// How a short kernel starts: its successor may start too, and it waits for its inputs.
__device__ inline void await_inputs() {
  ptx::let_next_kernel_start();
  ptx::await_prior_kernels();
}

// Small weights have left L2 since the last step. Call this before `await_inputs`.
__device__ inline void prefetch_floats(const float* values, int count) {
  if (threadIdx.x == 0 && blockIdx.x == 0 && count >= 4) ptx::prefetch_bulk(values, count / 4 * 16);
}

}  // namespace sluice::cuda
