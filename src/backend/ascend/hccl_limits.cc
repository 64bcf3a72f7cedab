#include "backend/ascend/hccl_limits.h"

#include <algorithm>

#include "backend/ascend/kernels/launches.h"
#include "base/numbers.h"
#include "base/text.h"
#include "sluice/error.h"

namespace sluice::ascend {
namespace {

constexpr int64_t kMebibyte = 1 << 20;
// The tokens of all ranks in one call. It bounds the memory for the worst case, in which they all
// come to one rank.
constexpr int kRoundTokens = 8192;
// Gathering sends every token everywhere, which suits only a few.
constexpr int kGatheredTokens = 512;
constexpr int kMaxDispatchedExperts = 1024;

// What an operator needs of the window.
struct WindowUse {
  int64_t fixed_bytes;
  int64_t token_bytes;  // for each token of one rank

  int64_t tokens_within(int64_t window) const {
    return std::max<int64_t>(window - fixed_bytes, 0) / token_bytes;
  }
  int64_t mebibytes_for(int64_t tokens) const {
    return ceil_div(fixed_bytes + tokens * token_bytes, kMebibyte);
  }
};

class HcclFitter {
 public:
  HcclFitter(const HcclLimits& limits, const ModelSpec& spec, const EngineOptions& options,
             MoePlan& moe, Reasons& reasons)
      : hidden_(round_up(spec.hidden_size, limits.expert_granule)),
        top_k_(spec.moe.top_k),
        ranks_(moe.placements.front().ranks()),
        options_(options),
        limits_(limits),
        moe_(moe),
        reasons_(reasons) {
    for (const Placement& placement : moe.placements)
      local_experts_ = std::max<int64_t>(local_experts_, placement.max_local_experts());
  }

  void run() {
    moe_.round_rows = std::max(1, kRoundTokens / ranks_);
    if (moe_.fused) fit_fused();
    if (!moe_.fused) fit_unfused();
  }

 private:
  std::string window() const { return concat("HCCL_BUFFSIZE=", limits_.window_bytes / kMebibyte); }

  void fit_fused() {
    if (local_experts_ * ranks_ > kernels::kMaxPhysicalExperts) {
      const std::string cause = concat("the fused operator takes at most ",
                                       kernels::kMaxPhysicalExperts, " experts, copies included");
      if (options_.moe == "fused")
        throw PlanError(concat("moe is fused, but ", cause, "; use --moe auto or fewer copies"));
      moe_.fused = false;
      reasons_["moe.path"] = cause;
      return;
    }
    reasons_["moe.path"] +=
        concat(", in calls of up to ", fused_round_rows(hidden_, top_k_, ranks_),
               " tokens a rank, with room for every row");
    reasons_["moe.dispatch_mode"] = "the fused operator serves steps of every size alike";
  }

  WindowUse dispatch_window() const {
    if (limits_.full_mesh)
      return {4 * kMebibyte, 4 * hidden_ * ranks_ * std::min(local_experts_, top_k_)};
    const auto padded = [](int64_t bytes) { return round_up<int64_t>(bytes, 512); };
    return {
        0, 2 * (local_experts_ * ranks_ * padded(2 * hidden_ + 64) + top_k_ * padded(2 * hidden_))};
  }

  // Empty if there is none.
  std::string obstacle_to_dispatch() const {
    if (limits_.max_dispatched_hidden == 0) return "is not known to run here";
    if (hidden_ < limits_.min_dispatched_hidden || hidden_ > limits_.max_dispatched_hidden) {
      return concat("takes hidden sizes from ", limits_.min_dispatched_hidden, " to ",
                    limits_.max_dispatched_hidden);
    }
    if (local_experts_ * ranks_ > kMaxDispatchedExperts)
      return concat("takes at most ", kMaxDispatchedExperts, " experts, copies included");
    constexpr std::array kMeshes = {16, 32, 64, 128, 192, 256, 384};
    if (limits_.full_mesh && ranks_ > 8 && std::ranges::count(kMeshes, ranks_) == 0)
      return concat("joins up to 8 ranks, or ", join(kMeshes));
    if (dispatch_window().tokens_within(limits_.window_bytes) == 0)
      return concat("needs more than ", window());
    return "";
  }

  void fit_unfused() {
    const std::string obstacle = obstacle_to_dispatch();
    moe_.gathers_small_steps = !obstacle.empty();
    const int limit = std::min(moe_.low_latency_rows, moe_.round_rows);
    std::string way = "Dispatch and Combine V2";
    if (moe_.gathers_small_steps) {
      moe_.low_latency_rows = std::max(1, kGatheredTokens / ranks_);
      way = concat("all-gather (Dispatch V2 ", obstacle, ')');
      if (moe_.low_latency_wire != WireFormat::kBf16 && moe_.mode != DispatchMode::kNormal)
        reasons_["moe.dispatch_dtype"] += "; all-gather sends bf16 and quantises on arrival";
      moe_.low_latency_wire = WireFormat::kBf16;
    } else {
      const WindowUse use = dispatch_window();
      moe_.low_latency_rows = std::min<int64_t>(limit, use.tokens_within(limits_.window_bytes));
      if (moe_.low_latency_rows < limit) {
        way += concat(" (", window(), " holds no more, and ", use.mebibytes_for(limit),
                      " would hold ", limit, ')');
      }
    }
    const std::string small = concat("up to ", moe_.low_latency_rows, " tokens a rank by ", way);
    const std::string large = "all-to-all, which waits for the counts in every layer";
    std::string& reason = reasons_["moe.dispatch_mode"];
    if (!moe_.mode) {
      reason = concat("low_latency for steps of ", small, "; normal for larger ones, by ", large);
    } else {
      reason =
          "as requested: " + (moe_.mode == DispatchMode::kNormal ? large : "calls of " + small);
    }
  }

  const int64_t hidden_;
  const int64_t top_k_;
  const int ranks_;
  int64_t local_experts_ = 0;  // experts on the fullest rank
  const EngineOptions& options_;
  const HcclLimits& limits_;
  MoePlan& moe_;
  Reasons& reasons_;
};

}  // namespace

int fused_round_rows(int64_t hidden, int64_t top_k, int ranks) {
  constexpr int64_t kMaxArrivingValues = int64_t{kRoundTokens} * 8 * 2048;
  const int64_t tokens = std::min<int64_t>(kRoundTokens, kMaxArrivingValues / (hidden * top_k));
  return static_cast<int>(std::max<int64_t>(1, tokens / ranks));
}

void fit_to_hccl(const HcclLimits& limits, const ModelSpec& spec, const EngineOptions& options,
                 MoePlan& moe, Reasons& reasons) {
  HcclFitter(limits, spec, options, moe, reasons).run();
}

}  // namespace sluice::ascend
