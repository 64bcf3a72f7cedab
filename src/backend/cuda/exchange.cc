#include "backend/cuda/exchange.h"

#include "base/text.h"
#include "comm/messages.h"
#include "moe/rounds.h"
#include "sluice/error.h"

namespace sluice::cuda {

WindowExchange::WindowExchange(const Context& context, int rank, int ranks, const MoeSpec& spec,
                               int hidden_size, std::chrono::milliseconds timeout)
    : context_(context),
      spec_(spec),
      hidden_size_(hidden_size),
      rows_per_round_(context.limits().max_batched_tokens / ranks) {
  ranks_.rank = rank;
  ranks_.count = ranks;
  ranks_.timeout_ns = std::chrono::nanoseconds(timeout).count();
  ranks_.silent_rank = silent_rank_.data<int>();
  *ranks_.silent_rank = -1;
  BumpAllocator size;
  lay_out_window(size);
  window_ = context.zeroed(size.used());
}

WindowExchange::~WindowExchange() {
  *ranks_.silent_rank = ranks_.rank;
  cudaStreamSynchronize(context_.gpu().stream);  // kernels may still write to the others' windows
  if (is_exported_) window_.abandon();
}

Window WindowExchange::lay_out_window(BumpAllocator& allocator) const {
  const int rows = context_.limits().max_batched_tokens;
  const size_t entries = size_t{1} * rows * spec_.active_experts();
  return {.signals = allocator.take<uint32_t>(size_t{kSignals} * kMaxCudaRanks),
          .rows = lay_out_encoded_rows(allocator, rows, hidden_size_),
          .experts = allocator.take<int>(entries),
          .results = allocator.take<Bf16>(entries * padded_cols(hidden_size_))};
}

void WindowExchange::connect(std::span<char* const> windows) {
  for (int rank = 0; rank < ranks_.count; ++rank) {
    BumpAllocator allocator(windows[rank]);
    ranks_.windows[rank] = lay_out_window(allocator);
  }
}

void WindowExchange::connect(Transport& transport) {
  cudaIpcMemHandle_t own = {};
  check(cudaIpcGetMemHandle(&own, window()), "sharing the window");
  is_exported_ = true;
  std::vector<char*> windows;
  for (const cudaIpcMemHandle_t& handle : gather_from_all(transport, own)) {
    void* memory = window();
    if (std::ssize(windows) != ranks_.rank) {
      check(cudaIpcOpenMemHandle(&memory, handle, cudaIpcMemLazyEnablePeerAccess),
            "opening another rank's window, which --moe unfused does without");
      others_windows_.emplace_back(memory);
    }
    windows.push_back(static_cast<char*>(memory));
  }
  connect(windows);
}

void WindowExchange::disconnect(Transport& transport) {
  context_.synchronize();
  others_windows_.clear();
  gather_from_all(transport, ranks_.rank);
  is_exported_ = false;
}

// A rank sends again only after every other has signalled its results, and so has read its window.
Branch WindowExchange::dispatch_ffn(const CudaExperts& experts, const EncodedRows& in, int rows,
                                    int max_rank_rows, Choices choices, float scale) const {
  const Gpu& gpu = context_.gpu();
  const Window& own = ranks_.windows[ranks_.rank];
  for_each_round(rows, max_rank_rows, rows_per_round_, [&](const Round& round) {
    send_rows(gpu, ranks_,
              {.in = in,
               .experts = choices.experts,
               .active_experts = choices.active_experts,
               .owners = experts.owners(),
               .first_row = round.first_row,
               .end_row = rows,
               .round_rows = round.max_rank_rows,
               .sends_values = experts.takes_values(),
               .sends_codes = experts.takes_codes()});
    give_signal(gpu, ranks_, Signal::kRowsSent);

    // This rank's own tokens fill the time until the others' arrive.
    if (round.first_row == 0) experts.compute_own(in, rows, choices, own.results);
    await_signal(gpu, ranks_, Signal::kRowsSent);

    // The down GEMM stores each result straight into the window of the token's rank.
    Bf16* results[kMaxCudaRanks];
    for (int rank = 0; rank < ranks_.count; ++rank) {
      const Rows<Bf16> all = {ranks_.windows[rank].results, hidden_size_};
      results[rank] = all[int64_t{round.first_row} * choices.active_experts];
    }
    experts.compute({.in = own.rows,
                     .rows = ranks_.count * round.max_rank_rows,
                     .expert_of_entry = own.experts,
                     .results = std::span(results, ranks_.count),
                     .rows_per_result = round.max_rank_rows});
    give_signal(gpu, ranks_, Signal::kResultsSent);
    await_signal(gpu, ranks_, Signal::kResultsSent);
  });
  return {.expert_rows = {own.results, hidden_size_}, .choices = choices, .scale = scale};
}

void WindowExchange::check_ranks() const {
  if (*ranks_.silent_rank < 0) return;
  throw DeviceError(concat("rank ", *ranks_.silent_rank, " did not answer rank ", ranks_.rank,
                           " within ", ranks_.timeout_ns / 1'000'000, " ms"));
}

}  // namespace sluice::cuda
