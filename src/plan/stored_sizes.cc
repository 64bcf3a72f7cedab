#include "plan/stored_sizes.h"

#include <algorithm>

#include "base/numbers.h"
#include "spec/step.h"

namespace sluice {
namespace {

void pad_weight(const Plan& plan, Weight& weight) {
  if (weight.role == Role::kVector) return;
  const Capabilities& device = plan.device.capabilities;
  weight.rows = round_up(weight.rows, device.weight_row_granule);
  if (device.weight_line_bytes > 0) {
    const auto line =
        static_cast<int>(device.weight_line_bytes / dtype_bytes(plan.format_of(weight)));
    weight.cols = round_up(weight.cols, line);
  }
  if (weight.role == Role::kExperts) {
    weight.rows = round_up(weight.rows, device.expert_granule);
    weight.cols = round_up(weight.cols, device.expert_granule);
  }
}

int64_t layer_state_bytes(const DeltaSpec& delta, const Plan& plan) {
  const Capabilities& device = plan.device.capabilities;
  if (device.delta_state_floats != nullptr) {
    return static_cast<int64_t>(sizeof(float) * device.delta_state_floats(delta)) * delta.key_heads;
  }
  const int64_t history =
      int64_t{delta.conv_channels()} * (std::max(delta.conv_width, device.least_conv_width) - 1);
  const int64_t matrices = int64_t{std::max(delta.key_dim, device.least_delta_key_dim)} *
                           delta.value_heads *
                           round_up(delta.value_dim, device.delta_value_granule);
  return history * dtype_bytes(plan.state.conv_dtype) +
         matrices * dtype_bytes(plan.state.recurrent_dtype);
}

}  // namespace

int64_t stored_weight_bytes(const ModelWeights& weights, const Plan& plan, Quantize quantize) {
  ModelWeights padded = weights;
  padded.update_each([&](Weight& weight) { pad_weight(plan, weight); });
  Plan seated = plan;
  if (seated.moe && plan.device.capabilities.stacks_experts_alike) {
    for (Placement& placement : seated.moe->placements) {
      auto& ranks = placement.experts_of_rank;
      ranks.front() = std::ranges::max(ranks, {}, [](const auto& held) { return held.size(); });
    }
  }
  return rank_weight_bytes(padded, seated, quantize);
}

int64_t stored_page_bytes(const ModelSpec& spec, const Plan& plan) {
  const Capabilities& device = plan.device.capabilities;
  const int64_t layers = spec.count(Mixer::kAttention) + (plan.speculation.uses_head ? 1 : 0);
  const int key_dim = device.stored_head_dim(spec.attention.head_dim);
  const int value_dim = round_up(key_dim, device.value_dim_granule);
  return layers * kPageTokens * spec.attention.kv_heads * (key_dim + value_dim) *
         dtype_bytes(plan.state.kv_dtype);
}

int64_t stored_slot_bytes(const ModelSpec& spec, const Plan& plan) {
  const int layers = spec.count(Mixer::kGatedDelta);
  return layers == 0 ? 0 : layers * layer_state_bytes(spec.delta, plan);
}

}  // namespace sluice
