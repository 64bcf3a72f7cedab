#include "backend/cuda/kernels/exchange.h"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/math.cuh"

namespace sluice::cuda {
namespace {

constexpr int kSendThreads = 128;

template <typename T>
__device__ void copy_row(T* target, const T* source, int count) {
  constexpr int kPerChunk = kChunkBytes / sizeof(T);
  for (int i = thread_index() * kPerChunk; i < count; i += kSendThreads * kPerChunk)
    store_as(target + i, load_as<uint4>(source + i));
}

// A block takes one place of one destination. Empty places are marked too.
__global__ void __launch_bounds__(kSendThreads)
    send_kernel(const __grid_constant__ Ranks ranks, Dispatch dispatch) {
  const auto destination = static_cast<int>(blockIdx.y);
  const Window& window = ranks.windows[destination];
  const int row = dispatch.first_row + static_cast<int>(blockIdx.x);
  const int place = ranks.rank * dispatch.round_rows + static_cast<int>(blockIdx.x);
  await_inputs();

  int expert = -1;
  if (thread_index() < dispatch.active_experts) {
    if (row < dispatch.end_row && destination != ranks.rank)
      expert = dispatch.experts[row * dispatch.active_experts + thread_index()];
    if (expert >= 0 && dispatch.owners[expert] != destination) expert = -1;
    window.experts[place * dispatch.active_experts + thread_index()] = expert;
  }
  if (__syncthreads_or(expert >= 0 ? 1 : 0) == 0) return;

  const EncodedRows& in = dispatch.in;
  if (dispatch.sends_values)
    copy_row(window.rows.values[place], in.values[row], in.values.stride());
  if (!dispatch.sends_codes) return;
  copy_row(window.rows.codes[place], in.codes[row], in.codes.stride());
  if (thread_index() == 0) window.rows.scales[place] = in.scales[row];
}

__global__ void __launch_bounds__(kSendThreads) move_kernel(RowMove move) {
  await_inputs();
  const auto row = static_cast<int>(blockIdx.x);
  const int words = move.row_bytes / 4;
  const int64_t from = move.from_rows != nullptr ? move.from_rows[row] : row;
  const int64_t to = move.to_rows != nullptr ? move.to_rows[row] : row;
  for (int i = thread_index(); i < words; i += kSendThreads)
    static_cast<int*>(move.to)[to * words + i] =
        static_cast<const int*>(move.from)[from * words + i];
}

__device__ uint32_t* count_of(const Window& window, Signal signal, int giver) {
  return window.signals + static_cast<int>(signal) * kMaxCudaRanks + giver;
}

// The counts live on the device, so a recorded graph can be replayed.
__global__ void give_kernel(const __grid_constant__ Ranks ranks, Signal signal) {
  await_inputs();
  const uint32_t given = *count_of(ranks.windows[ranks.rank], signal, ranks.rank) + 1;
  __threadfence_system();
  __syncwarp();
  if (thread_index() < ranks.count)
    ptx::store_release(count_of(ranks.windows[thread_index()], signal, ranks.rank), given);
}

// It lets no kernel start early: those would fill a GPU that the awaited rank may share.
__global__ void await_kernel(const __grid_constant__ Ranks ranks, Signal signal) {
  constexpr uint64_t kQuickWaitNs = 100'000;
  ptx::await_prior_kernels();
  if (thread_index() >= ranks.count) return;
  const Window& own = ranks.windows[ranks.rank];
  const uint32_t wanted = *count_of(own, signal, ranks.rank);
  const uint64_t start = ptx::nanoseconds();
  volatile int& silent_rank = *ranks.silent_rank;
  while (static_cast<int32_t>(ptx::load_acquire(count_of(own, signal, thread_index())) - wanted) <
         0) {
    const uint64_t waited = ptx::nanoseconds() - start;
    if (waited > kQuickWaitNs && silent_rank >= 0) return;
    if (waited > ranks.timeout_ns) silent_rank = thread_index();
  }
}

}  // namespace

void send_rows(const Gpu& gpu, const Ranks& ranks, const Dispatch& dispatch) {
  const Grid grid = {.blocks = dim3(dispatch.round_rows, ranks.count), .threads = kSendThreads};
  launch(gpu, send_kernel, grid, ranks, dispatch);
}

void move_rows(const Gpu& gpu, const RowMove& move) {
  if (move.count == 0) return;
  launch(gpu, move_kernel, {.blocks = dim3(move.count), .threads = kSendThreads}, move);
}

void give_signal(const Gpu& gpu, const Ranks& ranks, Signal signal) {
  launch(gpu, give_kernel, {.blocks = dim3(1), .threads = kWarp}, ranks, signal);
}

void await_signal(const Gpu& gpu, const Ranks& ranks, Signal signal) {
  launch(gpu, await_kernel, {.blocks = dim3(1), .threads = kWarp}, ranks, signal);
}

}  // namespace sluice::cuda
