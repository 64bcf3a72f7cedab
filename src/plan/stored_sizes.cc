#include "plan/stored_sizes.h"

#include <algorithm>
#include <utility>

#include "base/numbers.h"
#include "checkpoint/partitioning.h"
#include "spec/step.h"

namespace sluice {
namespace {

void pad_weight(const Plan& plan, Weight& weight) {
  if (weight.role == Role::kVector) return;
  const DeviceProfile& device = plan.profile_for(weight.role);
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

int64_t padded_bytes(const Plan& plan, Weight weight) {
  if (weight.role == Role::kNgramTable) return 0;
  pad_weight(plan, weight);
  return weight.bytes(weight.format);
}

// Of all but the routed experts.
int64_t partition_bytes(const ModelSpec& spec, const Plan& plan, const Partition& partition,
                        ModelWeights weights, DraftWeights draft) {
  keep_partition(spec, partition, weights);
  keep_partition(spec, partition, draft);
  int64_t bytes = 0;
  const auto count = [&](const Weight& weight) { bytes += padded_bytes(plan, weight); };
  weights.for_each(count);
  draft.for_each(count);
  count(plan.speculation.output_head_of(weights));
  return bytes;
}

// Takes the layer's routed experts out, and adds their sizes to the ranks that hold them.
void count_experts(const Plan& plan, const Placement& placement, LayerWeights& layer,
                   std::vector<int64_t>& bytes_of_rank) {
  const std::vector<FfnWeights> experts = std::exchange(layer.moe.experts, {});
  if (plan.offload.on_cpu) return;
  std::vector<std::vector<int>> held = placement.experts_of_rank;
  if (const size_t cached = plan.offload.cached_experts; cached > 0) {
    for (std::vector<int>& ids : held) ids.resize(std::min(ids.size(), cached));
  }
  if (plan.device.profile.stacks_experts_alike)
    std::ranges::fill(held, std::ranges::max(held, {}, [](const auto& ids) { return ids.size(); }));
  for (int rank = 0; rank < plan.ranks; ++rank) {
    for (const int id : held[rank]) bytes_of_rank[rank] += stored_expert_bytes(plan, experts[id]);
  }
}

}  // namespace

int64_t stored_weight_bytes(const Checkpoint& checkpoint, const Plan& plan) {
  ModelWeights weights = checkpoint.weights;
  assign_formats(plan.tensors, weights);
  DraftWeights draft = plan.speculation.uses_head ? checkpoint.draft.value() : DraftWeights();
  assign_formats(plan.speculation.tensors, draft);

  std::vector<int64_t> bytes(plan.ranks);
  auto placement = plan.placements().begin();
  for (LayerWeights& layer : weights.layers) {
    if (!layer.moe.experts.empty()) count_experts(plan, *placement++, layer, bytes);
  }
  if (!draft.layer.moe.experts.empty())
    count_experts(plan, plan.speculation.placement, draft.layer, bytes);

  const ModelSpec& spec = checkpoint.spec;
  int first_rank = 0;
  for (const Partition& partition : partition_model(spec, plan.tp_size)) {
    const int64_t own = partition_bytes(spec, plan, partition, weights, draft);
    for (int rank = first_rank++; rank < plan.ranks; rank += plan.tp_size) bytes[rank] += own;
  }
  return std::ranges::max(bytes) + (plan.ngram_table.in_memory ? plan.ngram_table.bytes : 0);
}

int64_t stored_expert_bytes(const Plan& plan, const FfnWeights& expert) {
  return padded_bytes(plan, expert.gate) + padded_bytes(plan, expert.up) +
         padded_bytes(plan, expert.down);
}

int64_t stored_page_bytes(const ModelSpec& spec, const Plan& plan) {
  const DeviceProfile& device = plan.device.profile;
  const int64_t layers = spec.count(Mixer::kAttention) + (plan.speculation.uses_head ? 1 : 0);
  const int key_dim = device.stored_head_dim(spec.attention.head_dim);
  const int value_dim = round_up(key_dim, device.value_dim_granule);
  int kv_heads = 0;
  for (const Partition& partition : partition_model(spec, plan.tp_size))
    kv_heads = std::max(kv_heads, partition.kv_heads.size);
  int64_t bytes = int64_t{device.page_tokens} * kv_heads * (key_dim + value_dim) *
                  dtype_bytes(plan.state.kv_dtype);
  if (spec.attention.indexer.heads > 0)
    bytes += static_cast<int64_t>(device.indexer_page_bytes(spec.attention.indexer));
  return layers * bytes;
}

int64_t stored_slot_bytes(const ModelSpec& spec, const Plan& plan) {
  const int layers = spec.count(Mixer::kGatedDelta);
  int64_t bytes = 0;
  for (const Partition& partition : partition_model(spec, plan.tp_size)) {
    if (partition.value_heads.size > 0)
      bytes = std::max(bytes, layer_state_bytes(partition.delta, plan));
  }
  const int64_t ple_values =
      int64_t{spec.ple_layers()} * spec.ple.conv_history() * spec.hyper.width();
  return layers * bytes + ple_values * dtype_bytes(plan.state.conv_dtype);
}

int64_t stored_vision_bytes(const Checkpoint& checkpoint, const Plan& plan) {
  if (!plan.vision || !checkpoint.vision) return 0;
  const auto& [spec, tensors, limits] = *plan.vision;
  const DeviceProfile& device = plan.device.profile;
  VisionWeights weights = *checkpoint.vision;
  assign_formats(tensors, weights);
  int64_t bytes = 0;
  weights.for_each([&](const Weight& weight) { bytes += padded_bytes(plan, weight); });

  const int64_t key_dim = device.stored_head_dim(spec.attention().head_dim);
  const int64_t value_dim = round_up<int64_t>(key_dim, device.value_dim_granule);
  const int64_t patch_bytes = int64_t{4} * spec.hidden_size +
                              spec.heads * (key_dim + value_dim) * dtype_bytes(plan.state.kv_dtype);
  bytes += limits.max_model_len * patch_bytes;
  // A chunk's input, projection, activation and encoded input.
  bytes += int64_t{4} * limits.max_batched_tokens * spec.widest_row() * 4;
  // The embeddings of the image in hand and of those in the cache are on the host.
  if (device.uses_host_memory)
    bytes += int64_t{2} * plan.vision->max_tokens() * spec.out_hidden_size * 4;
  return bytes;
}

}  // namespace sluice
