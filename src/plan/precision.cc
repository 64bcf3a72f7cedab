#include "plan/precision.h"

#include <algorithm>
#include <tuple>

#include "base/hadamard.h"
#include "base/text.h"
#include "checkpoint/gguf/ggml_types.h"
#include "sluice/error.h"

namespace sluice {
namespace {

// int32 holds any sum of this many products of two bytes.
constexpr int kMaxInt8Columns = 1 << 16;

// Routers, indexers and DeltaNet gates are small, and their errors steer everything after them.
bool is_large(Role role) {
  return role != Role::kRouter && role != Role::kIndexer && role != Role::kDeltaGates &&
         role != Role::kVector;
}

DType choose_format(const Weight& weight, const DeviceProfile& device, Quantize quantize) {
  if (weight.role == Role::kVector) return DType::kF32;
  if (weight.role == Role::kNgramTable) return weight.stored;  // the host only looks it up
  DType format = quantized_format(weight, quantize);
  if (!device.takes(format)) format = format == DType::kW4a8 ? DType::kInt8 : device.half_dtype();
  if (format == DType::kInt8 && weight.cols > kMaxInt8Columns) {
    throw PlanError(concat("tensor ", weight.name, " has ", weight.cols,
                           " columns, and INT8 allows ", kMaxInt8Columns));
  }
  return format;
}

// Weights that are kept as stored keep their rotation, or their lack of one.
int choose_rotation(const Weight& weight, DType format, const DeviceProfile& device) {
  if (!device.rotates_inputs) return 0;
  if (weight.stored_rotation > 0)
    return std::min(weight.stored_rotation, rotation_block(weight.cols));
  return format != weight.stored && takes_int8_rows(format) ? rotation_block(weight.cols) : 0;
}

std::string explain_kept(const ModulePlan& module, Quantize quantize) {
  if (module.bytes > module.ggml_bytes * 11 / 10 && module.ggml_bytes > 0) {
    return concat(module.stored_name, " is widened to ", dtype_name(module.computed),
                  " with the same values, so its ", format_bytes(module.ggml_bytes), " take ",
                  format_bytes(module.bytes));
  }
  if (takes_int8_blocks(module.stored) && !takes_int8_rows(module.stored)) {
    return concat("the checkpoint stores ", module.stored_name,
                  quantize == Quantize::kW4a8 && is_large(module.role)
                      ? ", which rounding again would only harm"
                      : "",
                  "; it is multiplied exactly, by int8 inputs with a scale for every ",
                  kScaleBlock);
  }
  switch (module.stored) {
    case DType::kInt8:
      return "the checkpoint stores int8 weights with scales";
    case DType::kW4a8:
      return "the checkpoint stores 4-bit weights for int8 inputs with a scale per token";
    case DType::kFp8:
      return "the checkpoint stores fp8, which is multiplied exactly, by float inputs";
    default:
      return quantize != Quantize::kNone
                 ? "small and sensitive, so it is not quantised"
                 : concat("the checkpoint stores ", dtype_name(module.stored));
  }
}

std::string explain_format(const ModulePlan& module, const DeviceProfile& device,
                           Quantize quantize) {
  const std::string_view stored = module.stored_name;
  if (module.computed == module.stored) return explain_kept(module, quantize);
  if (quantize != Quantize::kNone && is_large(module.role)) {
    return concat("quantize=", quantize == Quantize::kW8a8 ? "w8a8" : "w4a8", " converts ", stored,
                  " while loading",
                  module.computed == DType::kW4a8 ? ", to 4 bits with a scale for every 32" : "");
  }
  const bool grows = is_quantized(module.stored) && !is_quantized(module.computed);
  return concat(device.name, " has no ", stored, " kernels, so it is rounded to ",
                dtype_name(module.computed), grows ? "; quantize=w8a8 would halve that" : "");
}

std::string explain_rotation(const ModulePlan& module, const DeviceProfile& device) {
  if (module.rotation > 0) {
    return concat(", with weights and inputs rotated in Hadamard blocks of up to ", module.rotation,
                  " so that no outlier takes a token's whole range");
  }
  if (module.stored_rotated) {
    return concat(", but ", device.name, " cannot rotate inputs, so its rotation is undone");
  }
  const bool converted = module.computed != module.stored && takes_int8_rows(module.computed);
  return converted && !device.rotates_inputs
             ? concat(", and ", device.name,
                      " cannot rotate inputs, so outliers cost more accuracy")
             : "";
}

std::vector<ModulePlan> summarize(const ModelWeights& weights,
                                  const std::vector<TensorPlan>& tensors) {
  std::map<std::tuple<Role, DType, std::string_view, bool, DType>, ModulePlan> groups;
  auto tensor = tensors.begin();
  weights.for_each([&](const Weight& weight) {
    const auto [format, rotation] = *tensor++;
    const gguf::GgmlType* type = weight.ggml_type;
    const std::string_view name = type != nullptr ? type->name : dtype_name(weight.stored);
    ModulePlan& module =
        groups[{weight.role, weight.stored, name, weight.stored_rotation > 0, format}];
    module.role = weight.role;
    module.stored = weight.stored;
    module.stored_name = name;
    module.stored_rotated = weight.stored_rotation > 0;
    module.computed = format;
    module.rotation = std::max(module.rotation, rotation);
    if (!weight.remark.empty()) module.remark = weight.remark;
    module.matrices += 1;
    module.parameters += weight.size() + (weight.bias ? weight.rows : 0);
    module.bytes += weight.bytes(format);
    if (type != nullptr) module.ggml_bytes += weight.size() / type->block_cols * type->block_bytes;
  });
  std::vector<ModulePlan> modules;
  modules.reserve(groups.size());
  for (const auto& group : groups) modules.push_back(group.second);
  return modules;
}

// A token is rotated once, before it is sent, so the routed experts are all rotated or none is.
template <typename Weights>
bool rotates_experts(const Weights& weights, const DeviceProfile& device, Quantize quantize) {
  std::map<std::pair<DType, bool>, int> rotations;  // the largest, by how they are stored
  weights.for_each([&](const Weight& weight) {
    if (weight.role != Role::kExperts) return;
    int& rotation = rotations[{weight.stored, weight.stored_rotation > 0}];
    rotation = std::max(rotation,
                        choose_rotation(weight, choose_format(weight, device, quantize), device));
  });
  std::set<std::pair<bool, int>> kinds;
  for (const auto& [stored, rotation] : rotations) kinds.emplace(stored.second, rotation);
  if (kinds.size() <= 1) return true;
  const auto [is_stored_rotated, rotation] = *kinds.rbegin();
  if (is_stored_rotated && rotation > 0)
    throw PlanError(
        "only some of the checkpoint's routed experts are rotated; all or none must be");
  return false;
}

}  // namespace

Quantize parse_quantize(const std::string& option) {
  if (option == "none") return Quantize::kNone;
  if (option == "w8a8") return Quantize::kW8a8;
  if (option == "w4a8") return Quantize::kW4a8;
  throw PlanError(concat("quantize is \"", option, "\"; it must be none, w8a8 or w4a8"));
}

DType quantized_format(const Weight& weight, Quantize quantize) {
  if (quantize == Quantize::kNone || !is_large(weight.role)) return weight.stored;
  if (quantize == Quantize::kW8a8) return DType::kInt8;
  if (is_4_bit(weight.stored)) return weight.stored;
  if (weight.role == Role::kExperts) return DType::kW4a8;
  return dtype_bits(weight.stored) < 8 ? weight.stored : DType::kInt8;
}

template <typename Weights>
std::vector<TensorPlan> plan_tensors(const Weights& weights, const Plan& plan, Quantize quantize) {
  const bool rotates_all = rotates_experts(weights, plan.profile_for(Role::kExperts), quantize);
  std::vector<TensorPlan> tensors;
  weights.for_each([&](const Weight& weight) {
    const DeviceProfile& device = plan.profile_for(weight.role);
    const DType format = choose_format(weight, device, quantize);
    const bool may_rotate = rotates_all || weight.role != Role::kExperts;
    tensors.push_back({format, may_rotate ? choose_rotation(weight, format, device) : 0});
  });
  return tensors;
}
template std::vector<TensorPlan> plan_tensors(const ModelWeights&, const Plan&, Quantize);
template std::vector<TensorPlan> plan_tensors(const DraftWeights&, const Plan&, Quantize);
template std::vector<TensorPlan> plan_tensors(const VisionWeights&, const Plan&, Quantize);

void plan_precision(const Checkpoint& checkpoint, Quantize quantize, Plan& plan) {
  if (quantize == Quantize::kW4a8) {
    if (const DeviceProfile& device = plan.profile_for(Role::kExperts);
        !device.takes(DType::kW4a8)) {
      throw PlanError(concat("quantize is w4a8, but ", device.name,
                             " has no 4-bit kernels; use --quantize w8a8 or ", device.fallback,
                             ", or add --expert-device ", kHostDevice));
    }
    if (checkpoint.spec.count(FeedForward::kMoe) == 0) {
      plan.warnings.emplace_back("the model has no routed experts, so w4a8 is the same as w8a8");
    }
  }
  plan.tensors = plan_tensors(checkpoint.weights, plan, quantize);
  plan.modules = summarize(checkpoint.weights, plan.tensors);
  for (const ModulePlan& module : plan.modules) {
    if (module.role == Role::kVector || module.role == Role::kNgramTable) continue;
    const DeviceProfile& device = plan.profile_for(module.role);
    std::string& reason = plan.reasons[concat("modules.", role_name(module.role))];
    reason += concat(reason.empty() ? "" : "; for other matrices, ",
                     explain_format(module, device, quantize), explain_rotation(module, device),
                     module.remark.empty() ? "" : "; ", module.remark);
  }
}

}  // namespace sluice
