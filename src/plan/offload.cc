#include "plan/offload.h"

#include <algorithm>

#include "base/text.h"
#include "checkpoint/gguf/ggml_types.h"
#include "checkpoint/read_ahead.h"
#include "plan/ranks.h"
#include "plan/sizing.h"
#include "plan/stored_sizes.h"
#include "sluice/error.h"

namespace sluice {
namespace {

// For the program and its tokenizer.
constexpr int64_t kOffloadMarginBytes = 320 << 20;

bool asks_for_a_size(const EngineOptions& options) {
  return options.expert_memory.value_or("all") != "all";
}

int64_t bytes_in_file(const Weight& weight) {
  const gguf::GgmlType* type = weight.ggml_type;
  return type != nullptr ? weight.size() / type->block_cols * type->block_bytes
                         : weight.bytes(weight.stored);
}

// Any of a layer's experts must fit any place in its cache.
void check_same_layout(const Weight& one, const Weight& other) {
  if (one.format == other.format && one.scaling() == other.scaling() &&
      one.rotation == other.rotation)
    return;
  throw PlanError(concat("tensors ", one.name, " and ", other.name,
                         " are in different formats, so their layer's experts cannot stay on disk; "
                         "use --quantize w8a8"));
}

}  // namespace

std::vector<ExpertTier> expert_tiers(const ModelSpec& spec, const Device& device,
                                     const EngineOptions& options) {
  const std::string& place = options.expert_device;
  if (place != "auto" && place != kHostDevice && place != "same") {
    throw PlanError(
        concat("expert_device is \"", place, "\"; it must be auto, ", kHostDevice, " or same"));
  }
  const bool on_disk = asks_for_a_size(options);
  if (on_disk && parse_bytes(options.expert_memory.value_or("")).value_or(0) <= 0) {
    throw PlanError(concat("expert_memory is \"", options.expert_memory.value_or(""),
                           "\"; expected a size such as 8GiB, or all"));
  }
  if (spec.count(FeedForward::kMoe) == 0) return {{}};

  const bool is_cpu = device.profile.uses_host_memory;
  const bool has_cpu =
      device.host && place != "same" && plan_ranks(spec, device, options).ranks == 1;
  const bool on_cpu = !is_cpu && (place == kHostDevice || on_disk);
  if (on_cpu && !has_cpu) {
    throw PlanError(place == "same"
                        ? "expert_memory is for experts on the CPU, but expert_device is same"
                        : "experts on the CPU beside a device need a single rank; leave ep_size "
                          "and tp_size unset");
  }
  std::vector<ExpertTier> tiers = {{on_cpu, on_disk}};
  if (has_cpu && !on_cpu) tiers.push_back({.on_cpu = true});
  if ((is_cpu || has_cpu) && !options.expert_memory) tiers.push_back({!is_cpu, /*on_disk=*/true});
  return tiers;
}

OffloadPlanner::OffloadPlanner(const Checkpoint& checkpoint, const EngineOptions& options,
                               ExpertTier tier, Plan& plan)
    : spec_(checkpoint.spec), options_(options), tier_(tier), plan_(plan) {
  if (!tier.on_cpu && !tier.on_disk) return;
  ModelWeights weights = checkpoint.weights;
  assign_formats(plan.tensors, weights);
  for (const LayerWeights& layer : weights.layers) add_layer(layer);
  if (plan.speculation.uses_head && checkpoint.draft) {
    DraftWeights draft = *checkpoint.draft;
    assign_formats(plan.speculation.tensors, draft);
    const int64_t of_model = file_bytes_;
    add_layer(draft.layer);
    file_bytes_ = of_model;
  }
  for (const Placement& placement : plan.placements())
    local_experts_ = std::max(local_experts_, placement.max_local_experts());
  if (!tier.on_disk) return;

  int64_t cached = std::min(spec_.moe.top_k, local_experts_);
  if (asks_for_a_size(options))
    cached = parse_bytes(options.expert_memory.value_or("")).value_or(0) / slot_bytes_;
  if (cached == 0) {
    throw PlanError(concat("expert_memory is ", options.expert_memory.value_or(""),
                           ", but one expert of each layer takes ", format_bytes(slot_bytes_)));
  }
  plan.offload.cached_experts = cached < local_experts_ ? static_cast<int>(cached) : 0;
}

void OffloadPlanner::add_layer(const LayerWeights& layer) {
  int64_t largest = 0;
  for (const FfnWeights& expert : layer.moe.experts) {
    largest = std::max(largest, stored_expert_bytes(plan_, expert));
    for (const auto part : {&FfnWeights::gate, &FfnWeights::up, &FfnWeights::down}) {
      const Weight& weight = expert.*part;
      if (tier_.on_disk) check_same_layout(layer.moe.experts.front().*part, weight);
      if (&expert == &layer.moe.experts.front()) file_bytes_ += bytes_in_file(weight);
      converts_ |= weight.format != weight.stored;
    }
  }
  slot_bytes_ += largest;
}

int64_t OffloadPlanner::room_for_experts() const {
  const Device& device = plan_.expert_device();
  const int64_t margin = kOffloadMarginBytes + device.available_bytes / 64;
  if (tier_.on_cpu) return device.available_bytes - margin - plan_.offload.host_bytes;
  const double share = options_.gpu_memory_utilization.value_or(1);
  const auto allowed = static_cast<int64_t>(share * static_cast<double>(device.total_bytes));
  return (std::min(device.available_bytes, allowed) - margin) / plan_.memory.sharing_ranks -
         plan_.memory.total_bytes() + plan_.offload.cached_experts * slot_bytes_;
}

void OffloadPlanner::finish() {
  if (!tier_.on_cpu && !tier_.on_disk) return;
  OffloadPlan& offload = plan_.offload;
  // Each token's input, residual and shared result, and its experts' inputs and results.
  if (tier_.on_cpu)
    offload.host_bytes = int64_t{plan_.limits.max_batched_tokens} * spec_.hidden_size *
                         (20 + 2 * spec_.moe.active_experts());
  if (tier_.on_cpu && offload.cached_experts > 0) offload.host_bytes += ReadAhead::kRingBytes;
  const int64_t room = room_for_experts();
  if (offload.cached_experts > 0 && !asks_for_a_size(options_)) {
    const auto cached = static_cast<int>(
        std::clamp<int64_t>(room / slot_bytes_, offload.cached_experts, local_experts_ - 1));
    if (!tier_.on_cpu) plan_.memory.weight_bytes += (cached - offload.cached_experts) * slot_bytes_;
    offload.cached_experts = cached;
  }
  const int held = offload.cached_experts > 0 ? offload.cached_experts : local_experts_;
  if (tier_.on_cpu && held * slot_bytes_ > room) {
    throw MemoryShortfall(concat("not enough memory on the host: the routed experts need ",
                                 format_bytes(held * slot_bytes_), ", and there is room for ",
                                 format_bytes(std::max<int64_t>(0, room))));
  }
  if (tier_.on_cpu) offload.host_bytes += held * slot_bytes_;
  offload.read_bytes_per_chunk = (local_experts_ - held) * file_bytes_ * plan_.ranks;
  offload.read_bytes_per_token = offload.read_bytes_per_chunk * spec_.moe.top_k / spec_.moe.experts;
  explain();
}

void OffloadPlanner::explain() {
  Reasons& reasons = plan_.reasons;
  if (tier_.on_cpu) {
    reasons["experts.device"] = options_.expert_device == kHostDevice || asks_for_a_size(options_)
                                    ? "as requested"
                                    : "the model does not fit on " + plan_.device.profile.name;
    reasons["experts.host_bytes"] = "on the host, beside the device's memory below";
  }
  if (plan_.offload.cached_experts == 0) return;
  reasons["experts.cached_per_layer"] =
      concat("the most used of a rank's ", local_experts_, ", in ",
             asks_for_a_size(options_) ? "expert_memory" : "the memory that is left",
             "; the others are read from the checkpoint as they are needed");
  reasons["experts.read_bytes_per_token"] =
      concat("in decoding, if routing is even, which is the worst case; at 1 GB/s that takes ",
             plan_.offload.read_bytes_per_token / 1'000'000, " ms");
  reasons["experts.read_bytes_per_chunk"] = "for each step of a long prompt";
  if (converts_)
    plan_.warnings.emplace_back(
        "each expert is converted whenever it is read, which is slow; convert the checkpoint once "
        "with `sluice quantize`");
}

std::string describe_tier(const Plan& plan) {
  const OffloadPlan& offload = plan.offload;
  const std::string from_disk = concat(
      "are read from disk, up to ", format_bytes(offload.read_bytes_per_token), " for each token");
  return "the routed experts " + (!offload.on_cpu              ? from_disk
                                  : offload.cached_experts > 0 ? "run on the CPU and " + from_disk
                                                               : "run on the CPU");
}

}  // namespace sluice
