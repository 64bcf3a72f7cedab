#include "plan/support.h"

#include "base/text.h"
#include "sluice/error.h"

namespace sluice {
namespace {

void check_ops(const ModelSpec& spec, const DeviceProfile& device) {
  std::vector<std::string_view> lacking = spec.optional_ops();
  std::erase_if(lacking, [&](std::string_view op) { return device.optional_ops.contains(op); });
  if (lacking.empty()) return;
  throw PlanError(concat(spec.type, " needs ops that ", device.name, " lacks: ", join(lacking),
                         "; it runs with --device ", kHostDevice));
}

void check_sizes(const ModelSpec& spec, const DeviceProfile& device) {
  const auto check = [&](const char* what, int size, int limit) {
    if (size <= limit) return;
    throw PlanError(concat("the model's ", what, " is ", size, ", and ", device.name,
                           " takes at most ", limit, "; it runs with ", device.fallback));
  };
  check("hidden size", spec.hidden_size, device.max_hidden_size);
  check("widest matrix input", spec.widest_branch(), device.max_row_width);
  if (spec.count(Mixer::kAttention) > 0) {
    check("attention head size", spec.attention.head_dim, device.max_head_dim);
    check("number of attention heads", spec.attention.heads, device.max_heads);
    check("number of heads per KV head", spec.attention.heads / spec.attention.kv_heads,
          device.max_heads_per_kv);
    check("attention projection", spec.attention.projected_width(), device.max_row_width);
  }
  if (spec.count(Mixer::kGatedDelta) > 0) {
    check("DeltaNet key size", spec.delta.key_dim, device.max_delta_key_dim);
    check("convolution width", spec.delta.conv_width, device.max_conv_width);
    check("DeltaNet value size", spec.delta.value_dim, device.max_delta_value_dim);
    check("number of DeltaNet heads", spec.delta.value_heads, device.max_heads);
    if (spec.delta.conv_width < device.min_conv_width) {
      throw PlanError(concat("the model's convolution has no history, which ", device.name,
                             " needs; it runs with ", device.fallback));
    }
  }
  if (spec.count(FeedForward::kMoe) > 0) {
    check("number of experts", spec.moe.experts, device.max_experts);
    check("number of experts per token", spec.moe.top_k, device.max_top_k);
  }
}

void check_alike(const Weight& one, const Weight& other, const DeviceProfile& device) {
  if (one.format == other.format) return;
  throw PlanError(concat("tensor ", one.name, " is ", dtype_name(one.format), " and ", other.name,
                         " is ", dtype_name(other.format), ", but ", device.name,
                         " needs them alike; use --quantize w8a8 or ", device.fallback));
}

}  // namespace

void check_support(const Checkpoint& checkpoint, const Plan& plan) {
  const DeviceProfile& device = plan.device.profile;
  check_ops(checkpoint.spec, device);
  check_sizes(checkpoint.spec, device);
  if (plan.profile_for(Role::kExperts).mixes_gate_and_up) return;
  ModelWeights weights = checkpoint.weights;
  assign_formats(plan.tensors, weights);
  for (const LayerWeights& layer : weights.layers) {
    for (const FfnWeights& expert : layer.moe.experts) {
      check_alike(expert.gate, expert.up, device);
      if (device.mixes_experts) continue;
      check_alike(layer.moe.experts.front().gate, expert.gate, device);
      check_alike(layer.moe.experts.front().down, expert.down, device);
    }
    check_alike(layer.moe.shared.gate, layer.moe.shared.up, device);
  }
}

}  // namespace sluice
