#include "plan/exchange.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "sluice/error.h"

namespace sluice {
namespace {

constexpr std::array kDispatchModes = {DispatchMode::kNormal, DispatchMode::kLowLatency};

// The choice that an option names, or nothing for "auto".
template <typename Choice, size_t kCount>
std::optional<Choice> parse_choice(const char* option, const std::string& value,
                                   const std::array<Choice, kCount>& choices,
                                   std::string_view (*name_of)(Choice)) {
  if (value == "auto") return std::nullopt;
  std::vector<std::string_view> names = {"auto"};
  for (const Choice choice : choices) {
    if (value == name_of(choice)) return choice;
    names.push_back(name_of(choice));
  }
  throw PlanError(concat(option, " is \"", value, "\"; it must be one of ", join(names)));
}

std::string_view path_name(bool fused) { return fused ? "fused" : "unfused"; }

struct ExchangeRequest {
  explicit ExchangeRequest(const EngineOptions& options)
      : fused(parse_choice("moe", options.moe, std::array{true, false}, path_name)),
        mode(parse_choice("dispatch_mode", options.dispatch_mode, kDispatchModes, mode_name)),
        wire(parse_choice("dispatch_dtype", options.dispatch_dtype, kWireFormats, wire_name)) {}

  std::optional<bool> fused;
  std::optional<DispatchMode> mode;
  std::optional<WireFormat> wire;
};

class ExchangePlanner {
 public:
  ExchangePlanner(const Device& device, const std::set<DType>& expert_formats, int ranks,
                  const EngineOptions& options, Reasons& reasons)
      : device_(device.profile.label),
        fallback_(device.profile.fallback),
        exchange_(device.profile.exchange),
        shares_memory_(device.shares_memory),
        formats_(expert_formats),
        int8_experts_(std::ranges::all_of(expert_formats, takes_int8_rows)),
        ranks_(ranks),
        request_(options),
        wanted_(request_.wire.value_or(expert_input())),
        reasons_(reasons) {}

  MoePlan run() {
    if (!is_usable(wanted_)) refuse_wire();
    MoePlan moe;
    moe.expert_format = expert_format();
    moe.fused = choose_fused();
    moe.mode = request_.mode;
    moe.low_latency_rows = exchange_.low_latency_rows;
    moe.normal_wire = wire_in(DispatchMode::kNormal);
    moe.low_latency_wire = wire_in(DispatchMode::kLowLatency);
    moe.lossy = !is_lossless(wanted_);
    reasons_["moe.expert_format"] =
        "it follows from the expert tensors and `quantize`, whatever config.json says";
    reasons_["moe.dispatch_mode"] = explain_mode();
    reasons_["moe.dispatch_dtype"] = explain_wire();
    return moe;
  }

 private:
  std::string_view expert_format() const {
    if (formats_ == std::set{DType::kInt8}) return "w8a8";
    return formats_.size() == 1 ? dtype_name(*formats_.begin()) : "mixed";
  }

  WireFormat expert_input() const { return int8_experts_ ? WireFormat::kInt8 : WireFormat::kBf16; }

  // INT8 experts quantise BF16 rows to the very bytes that an INT8 wire would bring.
  bool is_lossless(WireFormat wire) const {
    return wire == WireFormat::kBf16 || wire == expert_input();
  }

  bool can_fuse(WireFormat wire) const {
    return exchange_.fuses_any_wire || wire == expert_input();
  }

  bool is_usable(WireFormat wire) const {
    return (is_lossless(wire) || exchange_.decodes_rows) &&
           (exchange_.unfused_takes_bf16 || can_fuse(wire));
  }

  [[noreturn]] void refuse_wire() const {
    std::vector<std::string_view> usable = {"auto"};
    for (const WireFormat wire : kWireFormats) {
      if (is_usable(wire)) usable.push_back(wire_name(wire));
    }
    throw PlanError(concat("dispatch_dtype is ", wire_name(wanted_), ", but ", expert_format(),
                           " experts on ", device_, " take ", wire_name(expert_input()),
                           " rows, and it does not convert ", wire_name(wanted_),
                           " on arrival; use one of ", join(usable), ", or ", fallback_));
  }

  WireFormat wire_in(DispatchMode mode) const {
    const int max_ranks = mode == DispatchMode::kNormal ? exchange_.max_normal_int8_ranks
                                                        : exchange_.max_low_latency_int8_ranks;
    return wanted_ == WireFormat::kInt8 && ranks_ > max_ranks ? WireFormat::kBf16 : wanted_;
  }

  struct Obstacle {
    std::string cause;
    std::string remedy;
  };

  std::optional<Obstacle> obstacle_to_fusing() const {
    if (exchange_.max_fused_ranks == 0) {
      return Obstacle{concat(device_, " has no fused operator"), "another device"};
    }
    const std::string subject = concat("the fused operator of ", device_);
    if (ranks_ > exchange_.max_fused_ranks) {
      return Obstacle{concat(subject, " joins at most ", exchange_.max_fused_ranks, " ranks"),
                      concat("--ep-size ", exchange_.max_fused_ranks)};
    }
    if (!exchange_.has_fused)
      return Obstacle{concat(subject, " is not installed, or failed its trial"),
                      exchange_.install_hint};
    if (ranks_ > 1 && exchange_.fuses_through_memory && !shares_memory_) {
      return Obstacle{concat(subject, " needs devices on one host that reach each other's memory"),
                      "such devices"};
    }
    if (formats_.size() > 1 && !exchange_.fuses_mixed_experts) {
      return Obstacle{concat(subject, " needs all experts in one format"), "--quantize w8a8"};
    }
    if (!can_fuse(wanted_)) {
      return Obstacle{concat(subject, " sends ", expert_format(), " experts only ",
                             wire_name(expert_input()), " rows"),
                      "--dispatch-dtype auto"};
    }
    return std::nullopt;
  }

  bool choose_fused() {
    std::string& reason = reasons_["moe.path"];
    if (request_.fused == false) {
      if (ranks_ < exchange_.min_unfused_ranks) {
        throw PlanError(concat("moe is unfused, but ", device_,
                               " has only the fused operator on one rank; use --moe auto or ",
                               fallback_));
      }
      reason = "as requested";
      return false;
    }
    const std::optional<Obstacle> obstacle = obstacle_to_fusing();
    if (!obstacle) {
      reason =
          concat(device_, " fuses dispatch, FFN and combine for ", expert_format(), " experts");
      return true;
    }
    if (request_.fused == true) {
      throw PlanError(
          concat("moe is fused, but ", obstacle->cause, "; use --moe auto or ", obstacle->remedy));
    }
    reason = obstacle->cause;
    return false;
  }

  std::string explain_mode() const {
    if (!exchange_.sends_counts) {
      return concat(device_, " sends rows in one way, whatever the mode");
    }
    if (request_.mode) return "as requested";
    return concat("low_latency for steps of up to ", exchange_.low_latency_rows,
                  " tokens on every rank, and normal for larger ones");
  }

  std::string explain_wire() const {
    if (!is_lossless(wanted_)) {
      return concat("as requested, though it changes results; rows are decoded on arrival",
                    int8_experts_ ? " and quantised to int8 for the experts" : "");
    }
    if (!int8_experts_) return "the experts do not all take per-token int8, so rows stay in bf16";
    if (wanted_ == WireFormat::kBf16) {
      return "as requested; rows are quantised on arrival, with the same result as int8";
    }
    std::vector<std::string_view> without_int8;
    for (const DispatchMode mode : kDispatchModes) {
      const bool is_used = request_.mode.value_or(mode) == mode;
      if (is_used && wire_in(mode) != wanted_) without_int8.push_back(mode_name(mode));
    }
    if (without_int8.empty()) {
      return "the experts take per-token int8, so each token is quantised once and nothing more "
             "is lost";
    }
    return concat(device_, " with ep_size ", ranks_, " is not known to carry int8 in ",
                  join(without_int8, " or "),
                  " mode, so there it sends bf16 and quantises on arrival, with the same result");
  }

  const std::string device_;
  const std::string fallback_;
  const ExchangeProfile& exchange_;
  const bool shares_memory_;
  const std::set<DType>& formats_;
  const bool int8_experts_;
  const int ranks_;
  const ExchangeRequest request_;
  const WireFormat wanted_;
  Reasons& reasons_;
};

}  // namespace

void check_dense_options(const EngineOptions& options) {
  const auto refuse = [](const char* option) {
    throw PlanError(concat("the model has no routed experts; leave ", option, " unset"));
  };
  if (ExchangeRequest(options).fused == true) refuse("moe");
  if (options.expert_placement) refuse("expert_placement");
}

MoePlan plan_exchange(const Device& device, const std::set<DType>& expert_formats, int ranks,
                      const EngineOptions& options, Reasons& reasons) {
  return ExchangePlanner(device, expert_formats, ranks, options, reasons).run();
}

}  // namespace sluice
