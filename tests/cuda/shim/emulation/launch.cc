// Kernel attributes, and the checks of a launch.

#include <map>
#include <mutex>
#include <span>
#include <utility>

#include "base/text.h"
#include "cuda_runtime.h"
#include "emulation/block.h"
#include "emulation/device.h"
#include "emulation/stream.h"

namespace sluice::emulation {
namespace {

constexpr size_t kSharedBytesWithoutOptIn = 48 << 10;

std::mutex mutex;
std::map<std::pair<int, const void*>, size_t> opted_in_bytes;  // by architecture and kernel

size_t shared_limit(const void* kernel) {
  const std::lock_guard lock(mutex);
  const auto found = opted_in_bytes.find({architecture().major, kernel});
  return found == opted_in_bytes.end() ? kSharedBytesWithoutOptIn : found->second;
}

bool is_within(dim3 extent, dim3 limit) {
  return extent.x >= 1 && extent.y >= 1 && extent.z >= 1 && extent.x <= limit.x &&
         extent.y <= limit.y && extent.z <= limit.z;
}

}  // namespace

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   std::function<void()> thread_body) {
  Grid grid = {config.gridDim, config.blockDim, config.dynamicSmemBytes, false,
               std::move(thread_body)};
  if (!is_within(grid.blocks, {INT32_MAX, 65535, 65535}))
    return fail(cudaErrorInvalidValue, "the grid is empty or too large");
  if (!is_within(grid.threads, {kMaxThreads, kMaxThreads, 64}) ||
      grid.threads.x * grid.threads.y * grid.threads.z > kMaxThreads)
    return fail(cudaErrorInvalidValue, "the block is empty or too large");
  if (grid.shared_bytes > shared_limit(kernel)) {
    return fail(cudaErrorInvalidValue, concat("the kernel may have ", shared_limit(kernel),
                                              " bytes of shared memory, not ", grid.shared_bytes));
  }
  for (const cudaLaunchAttribute& attribute : std::span(config.attrs, config.numAttrs))
    grid.may_start_early |= attribute.val.programmaticStreamSerializationAllowed != 0;
  return stream_of(config.stream).submit([grid](Stream&) { return run_grid(grid); });
}

}  // namespace sluice::emulation

namespace emulation = sluice::emulation;

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  const emulation::Architecture& architecture = emulation::architecture();
  if (static_cast<size_t>(value) > architecture.shared_bytes_per_block) {
    return emulation::fail(cudaErrorInvalidValue,
                           sluice::concat("a block on ", architecture.name, " cannot have ", value,
                                          " bytes of shared memory"));
  }
  const std::lock_guard lock(emulation::mutex);
  emulation::opted_in_bytes[{architecture.major, kernel}] = value;
  return cudaSuccess;
}
