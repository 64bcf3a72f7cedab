#include "plan/speculation.h"

#include <algorithm>

#include "base/hadamard.h"
#include "base/text.h"
#include "plan/precision.h"
#include "sluice/error.h"

namespace sluice {
namespace {

constexpr int kDefaultDrafts = 4;
constexpr int kForcedTokens = 8;

// The head shares the wire with the model's experts. Its rounding can change no output.
Quantize quantize_for_head(const EngineOptions& options, const Plan& plan) {
  const Quantize asked = parse_quantize(options.quantize);
  const auto has_experts = [&](auto is_of_kind) {
    return std::ranges::any_of(plan.modules, [&](const ModulePlan& module) {
      return module.role == Role::kExperts && is_of_kind(module.computed);
    });
  };
  if (asked != Quantize::kNone) return asked;
  return has_experts(is_4_bit)       ? Quantize::kW4a8
         : has_experts(is_quantized) ? Quantize::kW8a8
                                     : Quantize::kNone;
}

// Each draft reads the output head, which is many times the size of the MTP head's active weights.
void plan_output_head(const Checkpoint& checkpoint, Plan& plan) {
  const Role role = checkpoint.weights.head.present() ? Role::kHead : Role::kEmbedding;
  const DType format = std::ranges::find(plan.modules, role, &ModulePlan::role)->computed;
  const DeviceProfile& device = plan.device.profile;
  if (dtype_bits(format) < 8 || !device.takes(DType::kW4a8)) return;
  plan.speculation.output_head = {
      DType::kW4a8, device.rotates_inputs ? rotation_block(checkpoint.spec.hidden_size) : 0};
  plan.reasons["speculation.method"] += "; it drafts from a 4-bit copy of the output head";
}

}  // namespace

Weight SpeculationPlan::output_head_of(const ModelWeights& weights) const {
  if (!output_head) return {};
  Weight copy = weights.head.present() ? weights.head : weights.embedding;
  copy.format = output_head->format;
  copy.rotation = output_head->rotation;
  return copy;
}

void plan_speculation(const Checkpoint& checkpoint, const EngineOptions& options, bool affords_head,
                      Plan& plan) {
  SpeculationPlan& speculation = plan.speculation;
  std::string& reason = plan.reasons["speculation.method"];
  const std::optional<int> asked = options.num_speculative_tokens;
  speculation.tokens = asked.value_or(checkpoint.draft && affords_head ? kDefaultDrafts : 0);
  if (speculation.tokens < 0 || speculation.tokens > kMaxDrafts) {
    throw PlanError(concat("num_speculative_tokens is ", speculation.tokens,
                           "; it must be from 0 to ", kMaxDrafts));
  }
  if (asked == 0) {
    reason = "off, as requested";
    return;
  }
  speculation.forced_tokens = std::max(speculation.tokens, kForcedTokens);
  if (speculation.tokens == 0) {
    reason = checkpoint.draft ? "off, since the MTP head does not fit beside the model's context"
             : checkpoint.draft_problem.empty()
                 ? "the checkpoint has no MTP head; num_speculative_tokens would draft by lookup"
                 : "off, since the MTP head cannot be used: " + checkpoint.draft_problem;
    return;
  }
  if (!checkpoint.draft_problem.empty()) {
    throw CheckpointError(
        concat("num_speculative_tokens needs the MTP head, but ", checkpoint.draft_problem));
  }
  plan.reasons["speculation.num_speculative_tokens"] = "at most; as many as prove to save time";
  if (!checkpoint.draft) {
    reason = "the checkpoint has no MTP head, so drafts repeat the sequence's earlier text";
    return;
  }

  const Quantize quantize = quantize_for_head(options, plan);
  reason = concat("the checkpoint has an MTP head",
                  quantize != Quantize::kNone ? ", which is quantised like the model" : "");
  speculation.uses_head = true;
  speculation.tensors = plan_tensors(*checkpoint.draft, plan, quantize);
  speculation.placement = Placement::contiguous(checkpoint.spec.moe.experts, plan.ranks);
  plan_output_head(checkpoint, plan);
}

}  // namespace sluice
