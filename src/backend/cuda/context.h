#pragma once

#include <vector>

#include "backend/backend.h"
#include "backend/cuda/kernels/views.h"
#include "backend/cuda/profile.h"
#include "backend/cuda/runtime.h"
#include "comm/transport.h"
#include "plan/plan.h"

namespace sluice::cuda {

// What all the layers of one back end share.
class Context {
 public:
  // The plan's device must be the calling thread's. Waits end if one of `peers` fails.
  explicit Context(const Plan& plan, Transport* peers = nullptr);

  const Gpu& gpu() const { return gpu_; }
  const Limits& limits() const { return limits_; }

  // One op at a time works in the scratch memory. It grows only while loading.
  void reserve_scratch(size_t bytes);
  BumpAllocator scratch() const { return BumpAllocator(scratch_.data()); }
  size_t scratch_bytes() const { return scratch_.bytes(); }

  DeviceMemory zeroed(size_t bytes) const;
  template <typename T>
  DeviceMemory copy_of(const std::vector<T>& values) const {
    DeviceMemory memory(values.size() * sizeof(T));
    copy(memory.data(), values.data(), memory.bytes());
    return memory;
  }
  // In either direction, after all queued work. It returns when the copy is done.
  void copy(void* target, const void* source, size_t bytes) const;
  void synchronize() const;
  // Marks the work queued so far, and waits for what was marked.
  void record(const Event& event) const;
  void wait(const Event& event) const;

  // [max_outputs]: what the latest step sampled, for a kPendingToken in the next.
  Token* last_tokens() const { return last_tokens_.data<Token>(); }

 private:
  // Returns once `query` no longer says "not ready", and throws if another rank fails first.
  void watch_peers_while(FunctionRef<cudaError_t()> query) const;

  CudaStream stream_ = make_stream();
  Gpu gpu_;
  Limits limits_;
  Transport* peers_;
  DeviceMemory scratch_;
  DeviceMemory last_tokens_;
};

// Padded with zeros to `size`.
std::vector<float> padded_floats(const Weight& weight, size_t size);

}  // namespace sluice::cuda
