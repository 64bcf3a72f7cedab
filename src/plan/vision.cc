#include "plan/vision.h"

#include <algorithm>

#include "base/numbers.h"
#include "base/text.h"
#include "sluice/error.h"

namespace sluice {

std::vector<int> image_token_choices(const Checkpoint& checkpoint, const EngineOptions& options) {
  constexpr int kMostByDefault = 16384;
  constexpr int kFewest = 1024;
  constexpr int kMaxPixels = 1 << 26;
  if (!checkpoint.vision || options.language_model_only) return {};
  const VisionSpec& spec = checkpoint.vision->spec;
  const int per_token = spec.pixels_per_token();
  const std::optional<int> asked = options.max_image_pixels;
  if (asked && (*asked < per_token || *asked > kMaxPixels)) {
    throw PlanError(concat("max_image_pixels is ", *asked, "; it must be from ", per_token, " to ",
                           kMaxPixels));
  }
  const int usual = std::min(spec.max_pixels / per_token, kMostByDefault);
  const int context = options.max_model_len.value_or(checkpoint.spec.max_positions);
  const int tokens = std::max(1, std::min(asked ? *asked / per_token : usual, context));
  return asked || tokens <= kFewest ? std::vector{tokens} : std::vector{tokens, kFewest};
}

VisionPlan plan_vision(const VisionWeights& tower, const Plan& plan, Quantize quantize,
                       int max_tokens) {
  const DeviceProfile& device = plan.device.profile;
  VisionSpec spec = tower.spec;
  if (spec.attention().head_dim > device.max_head_dim || spec.widest_row() > device.max_row_width)
    throw PlanError(concat("the vision tower is too wide for ", device.name));
  spec.max_pixels = max_tokens * spec.pixels_per_token();
  spec.min_pixels = std::min(spec.min_pixels, spec.max_pixels);
  const int patches = max_tokens * spec.merged_patches();
  // A chunk of the largest image takes about as long to attend as a step does to prefill.
  const int chunk = round_up(device.default_batched_tokens / 4, spec.merged_patches());
  // The activations of a vision tower have outliers that INT8 bears only when they are rotated.
  if (!device.rotates_inputs) quantize = Quantize::kNone;
  return {.spec = spec,
          .tensors = plan_tensors(tower, plan, quantize),
          .limits = {.max_model_len = patches,
                     .max_sequences = 1,
                     .max_batched_tokens = std::min(chunk, patches),
                     .max_outputs = 1,
                     .kv_pages = ceil_div(patches, device.page_tokens),
                     .page_tokens = device.page_tokens}};
}

void explain_vision(const Checkpoint& checkpoint, const EngineOptions& options,
                    const std::string& obstacle, Plan& plan) {
  std::string& reason = plan.reasons["vision.enabled"];
  if (plan.vision) {
    reason = "the checkpoint has a vision tower; language_model_only would leave it out";
    if (options.quantize != "none")
      reason +=
          plan.device.profile.rotates_inputs ? "; quantize makes it w8a8" : "; it is not quantised";
    plan.reasons["vision.max_pixels"] =
        options.max_image_pixels ? "as requested, within the context"
        : obstacle.empty()       ? "the image processor's limit, within the context"
                                 : "lowered to fit in memory";
  } else if (options.language_model_only) {
    reason = "language_model_only leaves the vision tower out";
  } else if (checkpoint.vision) {
    reason = "the vision tower is left out, since with it there is this problem: " + obstacle;
    plan.warnings.push_back("images will be refused: " + reason);
  } else {
    reason = checkpoint.vision_problem.empty()
                 ? "the model has no vision tower"
                 : "the vision tower cannot be used: " + checkpoint.vision_problem;
  }
}

Plan tower_plan(Plan plan) {
  plan.limits = plan.vision.value().limits;
  plan.ranks = plan.tp_size = 1;
  plan.moe.reset();
  plan.offload = {};
  return plan;
}

}  // namespace sluice
