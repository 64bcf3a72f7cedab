#include "plan/precision.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/text.h"
#include "sluice/error.h"

namespace sluice {
namespace {

// int32 holds any sum of this many products of two bytes.
constexpr int kMaxInt8Columns = 1 << 16;

// Routers and DeltaNet gates are small, and their errors steer everything after them.
bool is_large(Role role) {
  return role != Role::kRouter && role != Role::kDeltaGates && role != Role::kVector;
}

DType choose_format(const Weight& weight, const Capabilities& device, bool to_w8a8) {
  if (weight.role == Role::kVector) return DType::kF32;
  const DType wanted = to_w8a8 && is_large(weight.role) ? DType::kInt8 : weight.stored;
  if (wanted == DType::kInt8 && weight.cols > kMaxInt8Columns) {
    throw PlanError(concat("tensor ", weight.name, " has ", weight.cols,
                           " columns, and INT8 allows ", kMaxInt8Columns));
  }
  const bool supported = std::ranges::count(device.weight_formats, wanted) > 0;
  return supported ? wanted : DType::kBf16;
}

std::string explain(const ModulePlan& module, const Capabilities& device, bool to_w8a8) {
  if (module.computed == DType::kInt8) {
    return module.stored == DType::kInt8
               ? "the checkpoint stores int8 weights with scales"
               : concat("quantize=w8a8 converts ", dtype_name(module.stored), " while loading");
  }
  if (module.computed != module.stored) {
    return concat(device.name, " has no ", dtype_name(module.stored),
                  " kernels, so it is rounded to ", dtype_name(module.computed));
  }
  return to_w8a8 ? "small and sensitive, so it is not quantised"
                 : concat("the checkpoint stores ", dtype_name(module.stored));
}

void plan_moe(Plan& plan) {
  std::set<DType> formats;
  for (const ModulePlan& module : plan.modules) {
    if (module.role == Role::kExperts) formats.insert(module.computed);
  }
  if (formats.empty()) return;
  const bool int8 = formats == std::set{DType::kInt8};
  const std::string_view format = int8                  ? "w8a8"
                                  : formats.size() == 1 ? dtype_name(*formats.begin())
                                                        : "mixed";
  plan.moe = {.path = "fused",
              .dispatch_dtype = int8 ? DType::kInt8 : DType::kBf16,
              .expert_format = std::string(format)};
  plan.reasons["moe.path"] = concat(plan.device.capabilities.name,
                                    " fuses dispatch, FFN and combine for every expert format");
  plan.reasons["moe.expert_format"] =
      "it follows from the expert tensors and `quantize`, whatever config.json says";
  plan.reasons["moe.dispatch_dtype"] = int8 ? "the experts take per-token int8, so each token is "
                                              "quantised once and nothing more is lost"
                                            : "float experts take bf16 rows, with no scales";
}

}  // namespace

std::vector<ModulePlan> plan_modules(const ModelWeights& weights, const Capabilities& device,
                                     bool to_w8a8) {
  std::map<std::pair<Role, DType>, ModulePlan> groups;
  weights.for_each([&](const Weight& weight) {
    ModulePlan& module = groups[{weight.role, weight.stored}];
    module.role = weight.role;
    module.stored = weight.stored;
    module.computed = choose_format(weight, device, to_w8a8);
    module.matrices += 1;
    module.parameters += weight.size() + (weight.bias ? weight.rows : 0);
    module.bytes += weight.bytes(module.computed);
  });
  std::vector<ModulePlan> modules;
  modules.reserve(groups.size());
  for (const auto& group : groups) modules.push_back(group.second);
  return modules;
}

void plan_precision(const Checkpoint& checkpoint, bool to_w8a8, Plan& plan) {
  const Capabilities& device = plan.device.capabilities;
  plan.modules = plan_modules(checkpoint.weights, device, to_w8a8);
  for (const ModulePlan& module : plan.modules) {
    if (module.role == Role::kVector) continue;
    std::string& reason = plan.reasons[concat("modules.", role_name(module.role))];
    reason +=
        concat(reason.empty() ? "" : "; for other matrices, ", explain(module, device, to_w8a8));
  }
  plan_moe(plan);
}

}  // namespace sluice
