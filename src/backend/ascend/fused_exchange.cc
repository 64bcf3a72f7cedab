#include "backend/ascend/fused_exchange.h"

#include <algorithm>
#include <utility>

#include "backend/ascend/hccl_limits.h"
#include "backend/ascend/verdict.h"
#include "base/numbers.h"
#include "base/text.h"
#include "moe/rounds.h"
#include "sluice/error.h"

namespace sluice::ascend {

FusedExchange::FusedExchange(Context& context, Transport* transport, int64_t hidden, int top_k)
    : context_(context), transport_(transport), timeout_(exec_timeout()) {
  launch_.rank = transport != nullptr ? transport->rank() : 0;
  launch_.ranks = transport != nullptr ? transport->size() : 1;
  launch_.top_k = top_k;
  launch_.hidden = static_cast<int32_t>(hidden);
  const uint64_t ticks_per_second = context.plan().device.isa == "a5" ? 1'000'000'000 : 50'000'000;
  launch_.timeout_ticks = timeout_.count() * ticks_per_second;
  // Ranks may differ in their cores, and must agree on their rounds.
  int cores = 2 * context.cube_cores();
  if (transport != nullptr) cores = std::ranges::min(gather_from_all(*transport, cores));
  round_rows_ = std::min({fused_round_rows(hidden, top_k, launch_.ranks),
                          context.plan().limits.max_batched_tokens,
                          cores * (kernels::kMaxPairsPerCore / top_k)});

  uint64_t bytes = uint64_t{kernels::kSignals} * kernels::kSignalBytes;
  const auto take = [&](uint64_t size) {
    return std::exchange(bytes, bytes + round_up<uint64_t>(size, 512));
  };
  const uint64_t rows = capacity(round_rows_);
  launch_.window = {
      .counts = take(sizeof(int32_t) * 2 * kernels::kMaxRanks * kernels::kMaxPhysicalExperts),
      .rows = take(2 * rows * hidden),
      .scales = take(4 * rows),
      .origins = take(4 * rows),
      .results = take(2 * rows / launch_.ranks * hidden)};
  const auto allocate = [&] {
    constexpr uint64_t kHugePageBytes = 2 << 20;  // only whole pages are shared
    window_ =
        context.allocate(Type::kInt8, {static_cast<int64_t>(round_up(bytes, kHugePageBytes))});
    context.clear(window_.rows(0, static_cast<int64_t>(launch_.window.counts)));
    context.synchronize();
    context.watch(window_.rows(int64_t{kernels::kFailed} * kernels::kSignalBytes, sizeof(int32_t)));
    launch_.windows[launch_.rank] = window_.address();
  };
  if (transport == nullptr) {
    allocate();
    return;
  }
  require_on_all_ranks(*transport, allocate);
  try {
    connect();
  } catch (const DeviceError&) {
    disconnect();
    throw;
  }
}

void FusedExchange::connect() {
  int32_t own_process = 0;
  require_on_all_ranks(*transport_, [&] {
    check(runtime().aclrtDeviceGetBareTgid(&own_process), "aclrtDeviceGetBareTgid");
  });
  std::vector<int32_t> processes = gather_from_all(*transport_, own_process);
  Key own = {};
  require_on_all_ranks(*transport_, [&] {
    const char* const doing = "sharing the window";
    check(runtime().aclrtIpcMemGetExportKey(window_.data(), window_.bytes(), own.data(), own.size(),
                                            0),
          doing);
    exported_ = own;
    check(runtime().aclrtIpcMemSetImportPid(own.data(), processes.data(), processes.size()), doing);
  });
  const std::vector<Key> keys = gather_from_all(*transport_, own);
  require_on_all_ranks(*transport_, [&] {
    for (int rank = 0; rank < launch_.ranks; ++rank) {
      if (rank == launch_.rank) continue;
      void* memory = nullptr;
      check(
          runtime().aclrtIpcMemImportByKey(&memory, keys[rank].data(), acl::kImportWithPeerAccess),
          "opening another rank's window");
      imported_.push_back(keys[rank]);
      launch_.windows[rank] = reinterpret_cast<uintptr_t>(memory);
    }
  });
}

void FusedExchange::close_imports() {
  if (!context_.stream().finish()) return;
  for (const Key& key : std::exchange(imported_, {})) runtime().aclrtIpcMemClose(key.data());
}

void FusedExchange::disconnect() {
  if (transport_ == nullptr) return;
  close_imports();
  gather_from_all(*transport_, launch_.rank);
  forget_ranks();
}

void FusedExchange::forget_ranks() {
  if (exported_) runtime().aclrtIpcMemClose(exported_->data());
  exported_.reset();
}

FusedExchange::~FusedExchange() {
  close_imports();
  if (!exported_) return;
  // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new)
  static auto& abandoned = *new std::vector<Tensor>;
  abandoned.push_back(window_);
}

void FusedExchange::run(const AscendExperts& experts, const Tensor& x, const AscendRouting& routing,
                        int max_rank_rows, float scale, const Tensor& residual) {
  const Context::Scope whole(context_);
  const int64_t hidden = launch_.hidden;
  const int64_t width = experts.down().values.dims[2];
  const int64_t room = capacity(std::min(max_rank_rows, round_rows_));
  const Tensor inputs = x.dims[0] > 0 ? widened(context_, x, hidden) : x;
  const auto scratch = [&](Type type, const Dims& dims) {
    return context_.scratch(type, dims).address();
  };
  kernels::MoeLaunch launch = launch_;
  launch.experts = static_cast<int32_t>(experts.physical_ids().size());
  launch.local_experts = experts.local_experts();
  launch.width = static_cast<int32_t>(width);
  launch.residual_cols = static_cast<int32_t>(residual.dims[1]);
  launch.is_int8 = experts.gate_up().is_int8() ? 1 : 0;
  launch.scale = scale;
  launch.physical_ids = experts.physical_ids().address();
  launch.gate_up = experts.gate_up().values.address();
  launch.gate_up_scales = experts.gate_up().scales.address();
  launch.down = experts.down().values.address();
  launch.down_scales = experts.down().scales.address();
  launch.core_counts =
      scratch(Type::kInt32, {int64_t{2} * context_.cube_cores(), kernels::kMaxPhysicalExperts});
  launch.codes = scratch(Type::kInt8, {x.dims[0], hidden});
  launch.gate_up_sums = scratch(Type::kF32, {room, 2 * width});
  launch.hidden_rows = scratch(Type::kBf16, {room, width});
  launch.hidden_scales = scratch(Type::kF32, {room});
  launch.down_sums = scratch(Type::kF32, {room, hidden});
  for_each_round(static_cast<int>(x.dims[0]), max_rank_rows, round_rows_, [&](const Round& round) {
    const auto own = [&](const Tensor& all) {
      return all.rows(round.first_row, round.rows).address();
    };
    launch.tokens = round.rows;
    launch.x = own(inputs);
    launch.expert_ids = own(routing.experts);
    launch.weights = own(routing.weights);
    launch.residual = own(residual);
    context_.launch(launch);
  });
}

void FusedExchange::check_ranks() const {
  context_.stream().make_current();
  context_.synchronize();
  const int32_t failure = context_.watched();
  if (failure == 0) return;
  const int silent_rank = failure - 1 - kernels::kCountsFrom;
  throw DeviceError(concat(
      "the fused operator on rank ", launch_.rank, " waited ", timeout_.count(), " s for ",
      silent_rank >= 0 ? concat("rank ", silent_rank) : concat("its counter ", failure - 1)));
}

}  // namespace sluice::ascend
