#pragma once

#include <chrono>

#include "backend/cuda/experts.h"
#include "backend/cuda/kernels/exchange.h"
#include "comm/transport.h"

namespace sluice::cuda {

// One rank's end of the traffic between experts, for all layers. The device does all the waiting.
class WindowExchange {
 public:
  WindowExchange(const Context& context, int rank, int ranks, const MoeSpec& spec, int hidden_size,
                 std::chrono::milliseconds timeout);
  WindowExchange(const WindowExchange&) = delete;
  WindowExchange& operator=(const WindowExchange&) = delete;
  // Ends any wait that is still running. A window that others may have open is never freed.
  ~WindowExchange();

  // Every rank's `window`, as this rank's device can address it. All must have the same limits.
  char* window() const { return window_.data(); }
  void connect(std::span<char* const> windows);
  // The same between the processes of one host, which all call it together.
  void connect(Transport& transport);
  // Returns once no rank has another's window open.
  void disconnect(Transport& transport);
  // For when the other ranks' processes have ended, so that the window can be freed.
  void forget_ranks() { is_exported_ = false; }

  // `CudaExperts::dispatch_ffn` over all ranks, with the same bits. Each rank calls it, even with
  // no rows, and gives the same `max_rank_rows`: the most that any of them has.
  Branch dispatch_ffn(const CudaExperts& experts, const EncodedRows& in, int rows,
                      int max_rank_rows, Choices choices, float scale) const;

  // After the stream has drained. Throws DeviceError if a rank fell silent: the results are void.
  void check_ranks() const;

 private:
  Window lay_out_window(BumpAllocator& allocator) const;

  const Context& context_;
  MoeSpec spec_;
  int hidden_size_;
  int rows_per_round_;  // all ranks' together fill one step's scratch memory
  DeviceMemory window_;
  std::vector<Resource<void*, cudaIpcCloseMemHandle>> others_windows_;
  bool is_exported_ = false;
  PinnedMemory silent_rank_{sizeof(int)};
  Ranks ranks_;
};

}  // namespace sluice::cuda
