// The runtime's calls that allocate, copy and fill.

#include <cstring>

#include "base/text.h"
#include "cuda_runtime_api.h"
#include "emulation/device.h"
#include "emulation/memory.h"
#include "emulation/overlap.h"
#include "emulation/stream.h"

namespace emulation = sluice::emulation;
using emulation::Space;

namespace {

cudaError_t allocate_in(Space space, void** pointer, size_t bytes) {
  if (const cudaError_t error = emulation::require_no_capture("allocating")) return error;
  emulation::note_stream_drained();
  *pointer = bytes == 0 ? nullptr : emulation::allocate(bytes, space);
  if (bytes == 0 || *pointer != nullptr) return cudaSuccess;
  return emulation::fail(cudaErrorMemoryAllocation, "out of memory");
}

cudaError_t release_in(Space space, void* pointer) {
  if (const cudaError_t error = emulation::require_no_capture("freeing")) return error;
  emulation::note_stream_drained();
  if (emulation::is_open_elsewhere(pointer))
    return emulation::fail(cudaErrorInvalidValue, "another rank still has this memory open");
  if (pointer == nullptr || emulation::release(pointer, space)) return cudaSuccess;
  return emulation::fail(cudaErrorInvalidValue, "the pointer to free is not an allocation");
}

bool on_device(const void* pointer, size_t bytes) {
  return emulation::space_of(pointer, bytes) == Space::kDevice;
}

cudaError_t check_copy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  const bool to_device =
      kind == cudaMemcpyDefault ? on_device(to, 1) : kind != cudaMemcpyDeviceToHost;
  const bool from_device =
      kind == cudaMemcpyDefault ? on_device(from, 1) : kind != cudaMemcpyHostToDevice;
  if (on_device(to, bytes) == to_device && on_device(from, bytes) == from_device)
    return cudaSuccess;
  return emulation::fail(
      cudaErrorInvalidValue,
      sluice::concat("a copy of ", bytes,
                     " bytes overruns an allocation or has the wrong direction"));
}

}  // namespace

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  *total_bytes = emulation::kDeviceBytes;
  *free_bytes = emulation::kDeviceBytes - emulation::allocated_device_bytes();
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return allocate_in(Space::kDevice, pointer, bytes);
}

cudaError_t cudaFree(void* pointer) { return release_in(Space::kDevice, pointer); }

cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  return allocate_in(Space::kPinned, pointer, bytes);
}

cudaError_t cudaFreeHost(void* pointer) { return release_in(Space::kPinned, pointer); }

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  if (const cudaError_t error = cudaMemcpyAsync(to, from, bytes, kind, nullptr)) return error;
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  return emulation::stream_of(stream).submit([=](emulation::Stream& queue) {
    if (const cudaError_t error = check_copy(to, from, bytes, kind)) return error;
    emulation::note_stream_drained();
    queue.copy(to, from, bytes);
    // A copy to pageable memory returns only when it is done.
    const bool waits = emulation::space_of(to, bytes) == Space::kPageable;
    return waits ? queue.wait_until(queue.position()) : cudaSuccess;
  });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  return emulation::stream_of(stream).submit([=](emulation::Stream&) {
    if (!on_device(to, bytes))
      return emulation::fail(cudaErrorInvalidValue, "a fill reaches outside device memory");
    emulation::note_stream_drained();
    std::memset(to, value, bytes);
    return cudaSuccess;
  });
}
