#include "plan/precision.h"

#include <algorithm>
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
  return supported ? wanted : device.half_dtype();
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

// Groups the weights by role and stored dtype, and chooses what each group is computed in.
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

}  // namespace

int64_t rank_weight_bytes(const ModelWeights& weights, const Plan& plan, bool to_w8a8) {
  const auto bytes = [&](const Weight& weight) {
    return weight.bytes(choose_format(weight, plan.device.capabilities, to_w8a8));
  };
  int64_t on_every_rank = 0;
  weights.for_each([&](const Weight& weight) {
    if (weight.role != Role::kExperts) on_every_rank += bytes(weight);
  });
  if (!plan.moe) return on_every_rank;

  std::vector<int64_t> expert_bytes(plan.ranks);
  auto placement = plan.moe->placements.begin();
  for (const LayerWeights& layer : weights.layers) {
    if (layer.moe.experts.empty()) continue;
    for (int rank = 0; rank < plan.ranks; ++rank) {
      for (const int id : placement->experts_of_rank[rank]) {
        const FfnWeights& expert = layer.moe.experts[id];
        expert_bytes[rank] += bytes(expert.gate) + bytes(expert.up) + bytes(expert.down);
      }
    }
    ++placement;
  }
  return on_every_rank + std::ranges::max(expert_bytes);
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
}

}  // namespace sluice
