#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "base/numbers.h"
#include "scheduler/sequence.h"

namespace sluice {

// A sequence's part of a step.
struct ScheduledSequence {
  // Those that rejected drafts have not spoilt. It holds from the delivery of the step's samples
  // until the sequence's `computed` advances.
  int kept_rows() const {
    return drafts > 0 ? std::max(1, sequence->length() - 1 - sequence->computed) : rows;
  }

  Sequence* sequence = nullptr;
  int rows = 0;
  // Its last rows, which want logits. The very last always does, since that shows whether the
  // step's work is finite and may be cached.
  int outputs = 0;
  int drafts = 0;                // its last rows, too
  Slice draft_slots = {};        // of the Drafter's
  int32_t slot_ahead = kNoSlot;  // which the step after writes, if that is already scheduled
};

// What a step still has room for.
struct TokenBudget {
  int rows = 0;
  int outputs = 0;
};

// A step for each group, with room for all but the longest histories, biases and masks.
inline std::vector<Step> make_steps(const Plan& plan) {
  const Limits& limits = plan.limits;
  const size_t tokens = std::min(size_t{1} * limits.max_outputs * limits.max_model_len, 1UL << 22);
  std::vector<Step> steps(plan.groups());
  for (Step& step : steps) {
    Step::for_each_array(step, [&](auto& array) { array.reserve(limits.max_batched_tokens); });
    step.page_tables.reserve(tokens / limits.page_tokens + limits.max_sequences);
    step.token_lists.reserve(tokens);
  }
  return steps;
}

// Tells each step how many tokens a rank may send to experts. Returns none if no step has rows.
inline std::span<const Step> finish_steps(std::vector<Step>& steps, int tp_size) {
  const int max_rows = std::ranges::max_element(steps, {}, &Step::rows)->rows();
  for (Step& step : steps) step.max_rank_rows = ceil_div(max_rows, tp_size);
  return std::span(steps).first(max_rows > 0 ? steps.size() : 0);
}

}  // namespace sluice
