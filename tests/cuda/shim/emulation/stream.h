#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "cuda_runtime_api.h"

namespace sluice::emulation {

// Work runs when it is submitted, but the host gains nothing from that: what is copied to pinned
// memory appears only when the host waits, and what is copied from it must stay unchanged till
// then.
class Stream {
 public:
  using Work = std::function<cudaError_t(Stream&)>;

  // Runs the work, or records it during a capture.
  cudaError_t submit(Work work);

  void begin_capture();
  std::vector<Work> end_capture();
  bool capturing() const { return captured_.has_value(); }

  // For work to call.
  void copy(void* to, const void* from, size_t bytes);

  // Positions count the copies so far that involve pinned memory.
  uint64_t position() const { return settled_ + transfers_.size(); }
  cudaError_t wait_until(uint64_t end);

 private:
  struct Transfer {
    void* download_to;          // or null
    const void* uploaded_from;  // or null
    std::vector<char> bytes;
  };

  std::optional<std::vector<Work>> captured_;
  std::deque<Transfer> transfers_;
  uint64_t settled_ = 0;
};

// A null handle is the calling thread's default stream.
Stream& stream_of(cudaStream_t handle);

// By this thread, so far.
int64_t graph_launches();

// Fails if this thread is capturing, when CUDA forbids calls that may wait for the device.
cudaError_t require_no_capture(const char* call);

}  // namespace sluice::emulation
