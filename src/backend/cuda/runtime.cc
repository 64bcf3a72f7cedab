#include "backend/cuda/runtime.h"

#include "base/text.h"
#include "sluice/error.h"

namespace sluice::cuda {

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw DeviceError(concat("CUDA failed while ", doing, ": ", cudaGetErrorString(status)));
}

CudaStream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return CudaStream(stream);
}

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  return Event(event);
}

DeviceMemory::DeviceMemory(size_t bytes) : bytes_(bytes) {
  if (bytes == 0) return;
  void* memory = nullptr;
  const std::string doing =
      concat("taking ", format_bytes(static_cast<int64_t>(bytes)), " of the GPU's memory");
  check(cudaMalloc(&memory, bytes), doing.c_str());
  memory_.reset(memory);
}

PinnedMemory::PinnedMemory(size_t bytes) : bytes_(bytes) {
  void* memory = nullptr;
  check(cudaMallocHost(&memory, bytes), "pinning host memory");
  memory_.reset(memory);
}

}  // namespace sluice::cuda
