#include "backend/ascend/profile.h"

#include <algorithm>
#include <array>
#include <map>

#include "backend/ascend/hccl_limits.h"
#include "backend/ascend/kernels/launches.h"
#include "base/text.h"
#include "moe/exchange.h"

namespace sluice::ascend {
namespace {

struct Chip {
  std::string_view soc_prefix;
  std::string_view name;
  DType half;
  int gibibytes;
  ExchangeProfile exchange;
  HcclLimits hccl = {};
};

// The last stands for any other.
std::array<Chip, 5> chips() {
  // Between hosts, which have eight chips each, normal mode carries only BF16.
  const ExchangeProfile a2 = {.max_ranks = 384,
                              .max_normal_int8_ranks = 8,
                              .max_low_latency_int8_ranks = kAnySize,
                              .low_latency_rows = 256};
  const ExchangeProfile a3 = {.max_ranks = 768,
                              .max_normal_int8_ranks = kAnySize,
                              .max_low_latency_int8_ranks = kAnySize,
                              .low_latency_rows = 512};
  ExchangeProfile a5 = a3;
  a5.max_ranks = 1024;
  const ExchangeProfile any = {.max_ranks = 8, .low_latency_rows = 256};
  return {{{"Ascend910B", "a2", DType::kBf16, 64, a2, {32, 10240}},
           {"Ascend910_93", "a3", DType::kBf16, 64, a3, {1024, 8192}},
           {"Ascend950", "a5", DType::kBf16, 96, a5, {1024, 8192}},
           {"Ascend310P", "310p", DType::kF16, 44, any},
           {"", "unknown", DType::kF16, 32, any}}};
}

DeviceProfile device_profile(const Chip& chip) {
  return {.name = "ascend",
          .label = concat("ascend:", chip.name),
          .visibility_hint = "ASCEND_RT_VISIBLE_DEVICES",
          .weight_formats = {chip.half, DType::kInt8},
          .kv_dtype = chip.half,
          .conv_dtype = chip.half,
          .activation_bytes = 2,
          .default_batched_tokens = 4096,
          .default_sequences = 128,
          .max_head_dim = 512,
          .max_delta_key_dim = 512,
          .max_experts = 1024,
          .max_top_k = 16,
          .max_hidden_size = 65535,
          .max_row_width = 65535,
          .mixes_gate_and_up = false,
          .mixes_experts = false,
          .max_delta_value_dim = 512,
          .max_heads = 256,
          .max_heads_per_kv = 64,
          .min_conv_width = 2,
          .chains_operators = true,
          .records_graphs = chip.half == DType::kBf16,
          .head_dim_granule = 16,
          .page_tokens = kNpuPageTokens,
          .expert_granule = 32,
          .spare_state_slots = 1,
          .min_state_slots = 8,
          .expert_value_bytes = 7,
          // HCCL's windows, the operators' workspaces, and scratch memory at the worst skew.
          .runtime_bytes = 4LL << 30,
          .stacks_experts_alike = true,
          .exchange = chip.exchange};
}

}  // namespace

Device describe_chip(std::string_view soc_name, bool has_dispatch_operator) {
  const auto all = chips();
  const Chip& chip = *std::ranges::find_if(
      all, [&](const Chip& known) { return soc_name.starts_with(known.soc_prefix); });
  Device device = {.profile = device_profile(chip),
                   .isa = std::string(chip.name),
                   .reason = concat("the chip is an ", soc_name),
                   .query_failed = chip.soc_prefix.empty()};
  if (device.query_failed) device.reason = "the chip could not be identified";
  if (chip.name == "310p")
    device.cannot_run =
        "the 310P lacks the operators that the ascend back end uses; use --device cpu";

  HcclLimits hccl = chip.hccl;
  // Of A5, Dispatch V2 is documented for the 950DT only.
  if (!has_dispatch_operator || soc_name.starts_with("Ascend950PR")) hccl.max_dispatched_hidden = 0;
  hccl.full_mesh = uses_full_mesh(chip.name);
  hccl.window_bytes = int64_t{number_from_environment("HCCL_BUFFSIZE", 1, 200)} << 20;
  hccl.expert_granule = device.profile.expert_granule;
  ExchangeProfile& exchange = device.profile.exchange;
  exchange.buffer_bytes = exchange_buffer_bytes;
  exchange.max_fused_ranks = chip.half == DType::kBf16 ? kernels::kMaxRanks : 0;
  exchange.fuses_through_memory = true;
  exchange.install_hint = "see the plan's device.operators";
  exchange.fit = std::bind_front(fit_to_hccl, hccl);
  return device;
}

std::vector<Device> assumed_devices() {
  const std::map<std::string, std::vector<std::string>> sold_as = {
      {"a2", {"910b", "910b1", "910b2", "910b3"}},
      {"a3", {"910c", "910_93"}},
      {"a5", {"950", "950dt"}},
      {"310p", {"300i", "310p3"}}};
  std::vector<Device> devices;
  for (const Chip& chip : chips()) {
    Device& device = devices.emplace_back(describe_chip(chip.soc_prefix));
    device.reason =
        concat(device.query_failed ? "a chip that cannot be identified" : chip.soc_prefix, " with ",
               chip.gibibytes, " GiB is assumed");
    device.total_bytes = int64_t{chip.gibibytes} << 30;
    device.operators = "CANN's operators and sluice's kernels are assumed";
    device.models = {device.isa};
    if (const auto found = sold_as.find(device.isa); found != sold_as.end())
      std::ranges::copy(found->second, std::back_inserter(device.models));
    if (device.isa == "a2" || device.isa == "a3") device.bytes_per_second = 1'600'000'000'000;
  }
  Device& first_generation = devices.emplace_back(devices.back());
  first_generation.models = {"910a", "910", "310b"};
  first_generation.refusal = "it lacks the operators that the ascend back end uses";
  return devices;
}

}  // namespace sluice::ascend
