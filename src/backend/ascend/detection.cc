#include <cstdlib>

#include "backend/ascend/ascend_backend.h"
#include "backend/ascend/context.h"
#include "backend/ascend/features.h"
#include "backend/ascend/packages.h"
#include "backend/ascend/profile.h"
#include "backend/ascend/trials.h"
#include "backend/ascend/verdict.h"
#include "base/host.h"
#include "base/text.h"
#include "sluice/error.h"

namespace sluice::ascend {
namespace {

void require_device(int index, int count) {
  if (index < count) return;
  const char* visible = std::getenv("ASCEND_RT_VISIBLE_DEVICES");
  throw DeviceError(concat("NPU ", index, " is needed, and CANN sees ", count,
                           visible != nullptr ? concat(" with ASCEND_RT_VISIBLE_DEVICES=", visible)
                                              : "; check the driver with `npu-smi info`"));
}

std::string runtime_version() {
  std::string package = "runtime";
  std::array<char, acl::kVersionBytes> version = {};
  const bool is_known =
      runtime().aclsysGetVersionStr(package.data(), version.data()) == acl::kSuccess;
  return is_known ? version.data() : "unknown";
}

Device identify_chip(int index, bool has_dispatch_operator) {
  const char* soc_name = runtime().aclrtGetSocName();
  const auto property = [&](acl::DeviceAttribute attribute) {
    int64_t value = 0;
    return runtime().aclrtGetDeviceInfo(index, attribute, &value) == acl::kSuccess ? value : 0;
  };
  const int64_t cube_cores = property(acl::DeviceAttribute::kCubeCores);
  const int64_t vector_cores = property(acl::DeviceAttribute::kVectorCores);
  const bool answered = soc_name != nullptr && cube_cores > 0 && vector_cores > 0;
  Device device = describe_chip(answered ? soc_name : "", has_dispatch_operator);
  if (device.query_failed && soc_name != nullptr)
    device.reason += concat("; CANN calls it ", soc_name);
  if (answered)
    device.reason += concat(" with ", cube_cores, " cube and ", vector_cores, " vector cores");
  device.reason += concat("; CANN ", runtime_version());
  return device;
}

Device open_device(int index) {
  const int count = visible_devices();
  require_device(index, count);
  Plan bare;
  bare.device.index = index;
  Context context(bare, nullptr);

  const Operators& operators = context.operators();
  Device device =
      identify_chip(index, operators.has(aclnn::kDispatch) && operators.has(aclnn::kCombine));
  device.index = index;
  device.visible = count;
  device.host_cpus = usable_cpus();
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  check(runtime().aclrtGetMemInfo(acl::MemoryKind::kHbm, &free_bytes, &total_bytes),
        "asking for the NPU's free memory");
  device.available_bytes = static_cast<int64_t>(free_bytes);
  device.total_bytes = static_cast<int64_t>(total_bytes);
  return device;
}

class FeatureFinder {
 public:
  explicit FeatureFinder(Device& device) : device_(device) {
    device.profile.records_graphs = false;
  }

  void run(bool custom) {
    find_attention();
    const bool has_kernels = custom && device_.profile.exchange.max_fused_ranks > 0;
    const auto own = [&](const char* feature, Trial trial) {
      return has_kernels && attempt(feature, [&](const Device& device) {
               custom_kernels(device.isa);
               trial(device);
             });
    };
    device_.has_rank_trial = device_.profile.exchange.has_fused =
        own(feature::kMoeKernel, [](const Device& device) { try_experts(device, nullptr); });
    if (own(feature::kDeltaKernels,
            [](const Device& device) { try_gated_delta(device, kPromptRows); })) {
      device_.profile.records_graphs = attempt(feature::kGraphs, [](Device device) {
        device.profile.records_graphs = true;
        try_attention(device, 64);
      });
    } else {
      find_stock_delta_rule();
    }
    if (!custom) notes_.emplace_back("not sluice's kernels, as requested");
    device_.operators = "CANN's";
    for (const std::string& note : notes_) device_.operators += "; " + note;
  }

 private:
  using Trial = FunctionRef<void(const Device&)>;
  static constexpr int kPromptRows = 70;  // two chunks

  // A feature that is only sometimes there fails without a word.
  bool attempt(const std::string& feature, Trial trial, bool is_expected = true) {
    Device hopeful = device_;
    hopeful.features.insert(feature);
    try {
      trial(hopeful);
    } catch (const StuckError&) {
      throw;
    } catch (const DeviceError& error) {
      if (is_expected) notes_.push_back(concat("not ", feature, " (", error.what(), ')'));
      return false;
    }
    device_.features.insert(feature);
    notes_.push_back(feature);
    return true;
  }

  // Only A5 has version 5 so far, and it refuses the earlier ones.
  void find_attention() {
    const auto trial = [](const Device& device) { try_attention(device, 256); };
    if (attempt(feature::kAttentionV5, trial, /*is_expected=*/false)) return;
    if (!attempt(feature::kAttentionV4, trial))
      device_.cannot_run = concat("attention failed its trial: ", notes_.back());
  }

  void find_stock_delta_rule() {
    const auto stock = [&](const char* feature, const char* op, int rows) {
      return attempt(feature, [&](const Device& device) {
        if (const std::string package = package_that_replaces(op); !package.empty())
          throw DeviceError(concat("the package ", package, " replaces its kernel"));
        try_gated_delta(device, rows);
      });
    };
    if (!stock(feature::kRecurrentRule, "recurrent_gated_delta_rule", 3)) {
      device_.warnings.emplace_back(
          "DeltaNet layers will be very slow, since neither sluice's kernels nor CANN's operator "
          "can "
          "be used; see device.operators");
    }
    stock(feature::kChunkedRule, "chunk_gated_delta_rule", kPromptRows);
  }

  Device& device_;
  std::vector<std::string> notes_;
};

}  // namespace

Device find_device(int index, bool custom_kernels) {
  Device device = open_device(index);
  if (device.cannot_run.empty()) FeatureFinder(device).run(custom_kernels);
  return device;
}

void run_rank_trial(Device& device, Transport& transport) {
  try {
    require_on_all_ranks(transport, [&] {
      if (!device.has_rank_trial) throw DeviceError(device.operators);
    });
    try_experts(device, &transport);
    device.operators += concat("; the fused kernel between ", transport.size(), " ranks");
  } catch (const DeviceError& error) {
    transport.check();  // a rank that has died is no verdict
    device.shares_memory = false;
    device.operators += concat("; not the fused kernel between ranks (", error.what(), ')');
  }
}

}  // namespace sluice::ascend
