#include "scheduler/draft_budget.h"

#include <algorithm>

namespace sluice {
namespace {

constexpr double kAllowance = 0.01;
constexpr double kMaxSavedSteps = 4;  // so that old gains do not pay for a long run of losses
constexpr double kMaxDraftCost = 4;   // in plain tokens
constexpr int kStepsPerTiming = 32;   // then a plain step is timed again

}  // namespace

void DraftBudget::observe(int sequences, int drafted, int accepted, double seconds) {
  ++steps_;
  sequences_ = sequences;
  PlainStep& plain = plain_steps_[sequences];
  if (drafted == 0) {
    // A disturbance only ever adds time, and too high a figure would flatter the drafts.
    const double weight = plain.seen_at == 0 ? 1 : seconds < plain.seconds ? 0.5 : 0.125;
    plain = {plain.seconds + weight * (seconds - plain.seconds), steps_};
    saved_seconds_ += kAllowance * seconds;
  } else if (plain.seen_at > 0) {
    plain.seconds = std::min(plain.seconds, seconds);
    const double token_seconds = plain.seconds / sequences;
    // More would be a disturbance, and would keep drafts off for a hundred times as long.
    const double extra_seconds =
        std::min(seconds - plain.seconds, kMaxDraftCost * drafted * token_seconds);
    saved_seconds_ += accepted * token_seconds - extra_seconds;
    draft_cost_ += 0.125 * (std::min(1.0, extra_seconds / drafted / token_seconds) - draft_cost_);
  }
  saved_seconds_ = std::min(saved_seconds_, kMaxSavedSteps * seconds);
}

int DraftBudget::drafts_for(const Acceptance& acceptance) const {
  const PlainStep& plain = plain_steps_[sequences_];
  if (saved_seconds_ < 0 || plain.seen_at == 0 || steps_ - plain.seen_at >= kStepsPerTiming)
    return 0;
  int drafts = 0;
  for (double worth = acceptance.rate(); drafts < max_drafts_ && worth > draft_cost_; ++drafts)
    worth *= acceptance.rate();
  // Only a draft can show that drafts have become worthwhile.
  return plain.seen_at == steps_ ? std::max(drafts, 1) : drafts;
}

}  // namespace sluice
