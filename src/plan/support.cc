#include "plan/support.h"

#include "base/text.h"
#include "sluice/error.h"

namespace sluice {
namespace {

void check_sizes(const ModelSpec& spec, const Capabilities& device) {
  const auto check = [&](const char* what, int size, int most) {
    if (size <= most) return;
    throw PlanError(concat("the model's ", what, " is ", size, ", and ", device.name,
                           " takes at most ", most, "; it runs with --device cpu"));
  };
  check("hidden size", spec.hidden_size, device.max_hidden_size);
  check("widest matrix input", spec.widest_branch(), device.max_row_width);
  if (spec.count(Mixer::kAttention) > 0) {
    check("attention head size", spec.attention.head_dim, device.max_head_dim);
    check("attention projection", spec.attention.projected_width(), device.max_row_width);
  }
  if (spec.count(Mixer::kGatedDelta) > 0) {
    check("DeltaNet key size", spec.delta.key_dim, device.max_delta_key_dim);
    check("convolution width", spec.delta.conv_width, device.max_conv_width);
  }
  if (spec.count(FeedForward::kMoe) > 0) {
    check("number of experts", spec.moe.experts, device.max_experts);
    check("number of experts per token", spec.moe.top_k, device.max_top_k);
  }
}

void check_gate_and_up(const FfnWeights& expert, const Plan& plan) {
  const DType gate = plan.format_of(expert.gate);
  const DType up = plan.format_of(expert.up);
  if (gate == up) return;
  throw PlanError(concat("tensor ", expert.gate.name, " is ", dtype_name(gate), " and ",
                         expert.up.name, " is ", dtype_name(up), ", but ",
                         plan.device.capabilities.name,
                         " needs them alike; use --quantize w8a8 or --device cpu"));
}

}  // namespace

void check_support(const Checkpoint& checkpoint, const Plan& plan) {
  check_sizes(checkpoint.spec, plan.device.capabilities);
  if (plan.device.capabilities.mixes_gate_and_up) return;
  for (const LayerWeights& layer : checkpoint.weights.layers) {
    for (const FfnWeights& expert : layer.moe.experts) check_gate_and_up(expert, plan);
    check_gate_and_up(layer.moe.shared, plan);
  }
}

}  // namespace sluice
