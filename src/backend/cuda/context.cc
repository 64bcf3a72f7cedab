#include "backend/cuda/context.h"

#include <thread>

namespace sluice::cuda {
namespace {

int attribute(cudaDeviceAttr name) {
  int device = 0;
  int value = 0;
  check(cudaGetDevice(&device), "finding the GPU");
  check(cudaDeviceGetAttribute(&value, name, device), "querying the GPU");
  return value;
}

}  // namespace

Context::Context(const Plan& plan, Transport* peers) : limits_(plan.limits), peers_(peers) {
  constexpr int kStaticSharedBytes = 1024;
  gpu_ = {.stream = stream_.get(),
          .multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
          .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - kStaticSharedBytes,
          .hopper = plan.device.isa == "sm90"};
  gpu_.overlaps_launches = gpu_.hopper && plan.execution.overlap_launches;
  last_tokens_ = zeroed(sizeof(Token) * limits_.max_outputs);
}

void Context::reserve_scratch(size_t bytes) {
  if (bytes <= scratch_.bytes()) return;
  scratch_ = {};
  scratch_ = zeroed(bytes);
}

DeviceMemory Context::zeroed(size_t bytes) const {
  DeviceMemory memory(bytes);
  if (bytes > 0) check(cudaMemsetAsync(memory.data(), 0, bytes, gpu_.stream), "clearing memory");
  synchronize();
  return memory;
}

void Context::copy(void* target, const void* source, size_t bytes) const {
  if (bytes == 0) return;
  if (peers_ != nullptr) synchronize();  // the copy itself would wait blindly
  check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, gpu_.stream), "copying");
  synchronize();
}

void Context::watch_peers_while(FunctionRef<cudaError_t()> query) const {
  while (peers_ != nullptr && query() == cudaErrorNotReady) {
    peers_->check();
    std::this_thread::yield();
  }
}

void Context::synchronize() const {
  watch_peers_while([&] { return cudaStreamQuery(gpu_.stream); });
  check(cudaStreamSynchronize(gpu_.stream), "running kernels");
}

void Context::record(const Event& event) const {
  check(cudaEventRecord(event.get(), gpu_.stream), "running kernels");
}

void Context::wait(const Event& event) const {
  watch_peers_while([&] { return cudaEventQuery(event.get()); });
  check(cudaEventSynchronize(event.get()), "running kernels");
}

std::vector<float> padded_floats(const Weight& weight, size_t size) {
  std::vector<float> values = weight.read_floats();
  values.resize(size);
  return values;
}

}  // namespace sluice::cuda
