#include "plan/stored_sizes.h"

#include <algorithm>

#include "base/numbers.h"
#include "spec/step.h"

namespace sluice {
namespace {

void pad_weight(const Plan& plan, Weight& weight) {
  if (weight.role == Role::kVector) return;
  const DeviceProfile& device = plan.device.profile;
  weight.rows = round_up(weight.rows, device.weight_row_granule);
  if (device.weight_line_bytes > 0) {
    const auto line = static_cast<int>(device.weight_line_bytes / dtype_bytes(weight.format));
    weight.cols = round_up(weight.cols, line);
  }
  if (weight.role == Role::kExperts) {
    weight.rows = round_up(weight.rows, device.expert_granule);
    weight.cols = round_up(weight.cols, device.expert_granule);
  }
}

int64_t layer_state_bytes(const DeltaSpec& delta, const Plan& plan) {
  const DeviceProfile& device = plan.device.profile;
  if (device.delta_state_floats != nullptr) {
    return static_cast<int64_t>(sizeof(float) * device.delta_state_floats(delta)) * delta.key_heads;
  }
  const int64_t history =
      int64_t{delta.conv_channels()} * (std::max(delta.conv_width, device.stored_conv_width) - 1);
  const int64_t matrices = int64_t{std::max(delta.key_dim, device.min_delta_key_dim)} *
                           delta.value_heads *
                           round_up(delta.value_dim, device.delta_value_granule);
  return history * dtype_bytes(plan.state.conv_dtype) +
         matrices * dtype_bytes(plan.state.recurrent_dtype);
}

}  // namespace

int64_t stored_weight_bytes(ModelWeights weights, const std::vector<TensorPlan>& tensors,
                            const Plan& plan) {
  assign_formats(tensors, weights);
  const auto bytes = [](const Weight& weight) { return weight.bytes(weight.format); };
  int64_t on_every_rank = plan.speculation.weight_bytes;
  weights.update_each([&](Weight& weight) {
    pad_weight(plan, weight);
    if (weight.role != Role::kExperts) on_every_rank += bytes(weight);
  });

  std::vector<int64_t> expert_bytes(plan.ranks);
  auto placement = plan.placements().begin();
  for (const LayerWeights& layer : weights.layers) {
    if (layer.moe.experts.empty()) continue;
    std::vector<std::vector<int>> held = placement++->experts_of_rank;
    if (plan.device.profile.stacks_experts_alike)
      held.front() = std::ranges::max(held, {}, [](const auto& experts) { return experts.size(); });
    for (int rank = 0; rank < plan.ranks; ++rank) {
      for (const int id : held[rank]) {
        const FfnWeights& expert = layer.moe.experts[id];
        expert_bytes[rank] += bytes(expert.gate) + bytes(expert.up) + bytes(expert.down);
      }
    }
  }
  return on_every_rank + std::ranges::max(expert_bytes);
}

int64_t stored_page_bytes(const ModelSpec& spec, const Plan& plan) {
  const DeviceProfile& device = plan.device.profile;
  const int64_t layers = spec.count(Mixer::kAttention) + (plan.speculation.uses_head ? 1 : 0);
  const int key_dim = device.stored_head_dim(spec.attention.head_dim);
  const int value_dim = round_up(key_dim, device.value_dim_granule);
  return layers * device.page_tokens * spec.attention.kv_heads * (key_dim + value_dim) *
         dtype_bytes(plan.state.kv_dtype);
}

int64_t stored_slot_bytes(const ModelSpec& spec, const Plan& plan) {
  const int layers = spec.count(Mixer::kGatedDelta);
  return layers == 0 ? 0 : layers * layer_state_bytes(spec.delta, plan);
}

}  // namespace sluice
