#pragma once

// Holds kernels to the rule of overlapped launches. A block of such a kernel runs as far as it can
// before the kernels ahead of it count as ended. Until then it may write no device memory, and read
// no allocation that a kernel has written since the stream last drained. Page protection enforces
// that, for the whole process, so only one thread may use the device meanwhile.

namespace sluice::emulation {

class OverlapCheck {
 public:
  OverlapCheck();
  OverlapCheck(const OverlapCheck&) = delete;
  OverlapCheck& operator=(const OverlapCheck&) = delete;
  ~OverlapCheck();
};

// These do nothing unless an OverlapCheck exists.
void note_stream_drained();
void note_kernel_start(bool may_start_early);
// Returns whether the block is early, which it then is until `end_prior_kernels`.
bool begin_block();
void end_prior_kernels();

}  // namespace sluice::emulation
