#include "plan/speculation.h"

#include <algorithm>

#include "base/text.h"
#include "plan/precision.h"
#include "sluice/error.h"

namespace sluice {
namespace {

constexpr int kMaxDrafts = 16;

// The head shares the wire with the model's experts. Its rounding can change no output.
Quantize quantize_for_head(const EngineOptions& options, const Plan& plan) {
  const Quantize asked = parse_quantize(options.quantize);
  const bool has_int8_experts = std::ranges::any_of(plan.modules, [](const ModulePlan& module) {
    return module.role == Role::kExperts && takes_int8_rows(module.computed);
  });
  return asked == Quantize::kNone && has_int8_experts ? Quantize::kW8a8 : asked;
}

}  // namespace

void plan_speculation(const Checkpoint& checkpoint, const EngineOptions& options, Plan& plan) {
  SpeculationPlan& speculation = plan.speculation;
  std::string& reason = plan.reasons["speculation.method"];
  speculation.tokens = options.num_speculative_tokens.value_or(0);
  if (speculation.tokens < 0 || speculation.tokens > kMaxDrafts) {
    throw PlanError(concat("num_speculative_tokens is ", speculation.tokens,
                           "; it must be from 0 to ", kMaxDrafts));
  }
  if (speculation.tokens == 0) {
    reason = checkpoint.draft ? "off, though num_speculative_tokens would use the MTP head"
                              : "off unless num_speculative_tokens asks for it";
    return;
  }
  if (!checkpoint.draft_problem.empty()) {
    throw CheckpointError(
        concat("num_speculative_tokens needs the MTP head, but ", checkpoint.draft_problem));
  }
  if (!checkpoint.draft) {
    reason = "the checkpoint has no MTP head, so drafts repeat the sequence's earlier text";
    return;
  }

  const Quantize quantize = quantize_for_head(options, plan);
  reason = concat("the checkpoint has an MTP head",
                  quantize != Quantize::kNone ? ", which is quantised like the model" : "");
  speculation.uses_head = true;
  speculation.tensors = plan_tensors(*checkpoint.draft, plan.device.profile, quantize);
  speculation.placement = Placement::contiguous(checkpoint.spec.moe.experts, plan.ranks);
}

}  // namespace sluice
