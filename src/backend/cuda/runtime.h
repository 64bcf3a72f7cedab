#pragma once

// Errors and ownership for the CUDA runtime.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <span>
#include <tuple>
#include <type_traits>
#include <vector>

namespace sluice::cuda {

// Throws DeviceError unless `status` is success. `doing` is a phrase such as "copying logits".
void check(cudaError_t status, const char* doing);

template <auto kRelease>
struct Releaser {
  void operator()(auto* resource) const { kRelease(resource); }
};

template <typename Pointer, auto kRelease>
using Resource = std::unique_ptr<std::remove_pointer_t<Pointer>, Releaser<kRelease>>;

using CudaStream = Resource<cudaStream_t, cudaStreamDestroy>;
using Graph = Resource<cudaGraphExec_t, cudaGraphExecDestroy>;
using Event = Resource<cudaEvent_t, cudaEventDestroy>;

CudaStream make_stream();
Event make_event();

// Bytes on the device. They are not cleared.
class DeviceMemory {
 public:
  DeviceMemory() = default;
  explicit DeviceMemory(size_t bytes);

  template <typename T = char>
  T* data() const {
    return static_cast<T*>(memory_.get());
  }
  size_t bytes() const { return bytes_; }
  // Leaves it allocated until the process ends.
  void abandon() { std::ignore = memory_.release(); }

 private:
  Resource<void*, cudaFree> memory_;
  size_t bytes_ = 0;
};

// Host memory that kernels and copies can reach at the same address.
class PinnedMemory {
 public:
  PinnedMemory() = default;
  explicit PinnedMemory(size_t bytes);

  template <typename T = char>
  T* data() const {
    return static_cast<T*>(memory_.get());
  }
  size_t bytes() const { return bytes_; }

 private:
  Resource<void*, cudaFreeHost> memory_;
  size_t bytes_ = 0;
};

// Lays arrays out one after another. With no memory, it only measures them.
class BumpAllocator {
 public:
  explicit BumpAllocator(char* memory = nullptr) : memory_(memory) {}

  template <typename T>
  T* take(size_t count) {
    constexpr size_t kAlignment = 256;
    const size_t offset = used_;
    used_ += (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
    return memory_ != nullptr ? reinterpret_cast<T*>(memory_ + offset) : nullptr;
  }
  size_t used() const { return used_; }

 private:
  char* memory_;
  size_t used_ = 0;
};

}  // namespace sluice::cuda
