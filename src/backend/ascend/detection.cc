#include <cstdlib>

#include "backend/ascend/ascend_backend.h"
#include "backend/ascend/gated_delta.h"
#include "backend/ascend/profile.h"
#include "base/host.h"
#include "base/text.h"
#include "sluice/error.h"

namespace sluice::ascend {
namespace {

// The fused operator's routing is tiled for this many, whatever the chip has.
constexpr int64_t kFusedVectorCores = 40;

void require_device(int index, int count) {
  if (index < count) return;
  const char* visible = std::getenv("ASCEND_RT_VISIBLE_DEVICES");
  throw DeviceError(concat("NPU ", index, " is needed, and CANN sees ", count,
                           visible != nullptr ? concat(" with ASCEND_RT_VISIBLE_DEVICES=", visible)
                                              : "; check the driver with `npu-smi info`"));
}

std::string runtime_version() {
  int32_t major = 0, minor = 0, patch = 0;
  if (runtime().aclrtGetVersion(&major, &minor, &patch) != acl::kSuccess) return "unknown";
  return concat(major, '.', minor, '.', patch);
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
  device.reason += concat("; ACL ", runtime_version());
  if (vector_cores < kFusedVectorCores) device.profile.exchange.max_fused_ranks = 0;
  return device;
}

}  // namespace

Device find_device(int index) {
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

  device.operators = operators.description();
  ExchangeProfile& exchange = device.profile.exchange;
  exchange.has_fused_int8 = operators.has(aclnn::kFusedInt8);
  exchange.has_fused_float = operators.has(aclnn::kFusedHalf);
  if (device.profile.chunks_delta_rule && !chunked_rule_works(context)) {
    device.profile.chunks_delta_rule = false;
    device.profile.recurrent_state_remark = describe_chip("").profile.recurrent_state_remark;
    device.operators += "; not ChunkGatedDeltaRule, which failed a trial";
  }
  return device;
}

}  // namespace sluice::ascend
