#include "scheduler/speculator.h"

#include <utility>

namespace sluice {

Speculator::Speculator(const Plan& plan, std::deque<RankScheduler>& ranks)
    : max_drafts_(plan.speculation.tokens),
      fixed_drafts_(plan.speculation.adapts ? std::nullopt : std::optional(max_drafts_)),
      tp_size_(plan.tp_size),
      ranks_(ranks),
      budget_(max_drafts_, plan.groups() * plan.limits.max_sequences) {
  if (plan.speculation.uses_head) steps_ = make_steps(plan);
}

std::span<const Step> Speculator::propose(bool only_decodes, double step_seconds) {
  start_ = Clock::now();
  only_decodes_ = only_decodes;
  record_acceptance(step_seconds);
  if (max_drafts_ == 0) return {};
  // Beside a prompt there is no telling what drafts cost, so there are none.
  const auto wanted = [&](const Sequence& sequence) {
    if (!only_decodes) return 0;
    return fixed_drafts_ ? *fixed_drafts_ : budget_.drafts_for(sequence.acceptance);
  };
  const bool has_head = !steps_.empty();
  for (RankScheduler& rank : ranks_) {
    rank.drafter().begin(rank.batch(), wanted);
    rank.drafter().propose_by_lookup(has_head);
  }
  if (has_head) return prepare(Pass::kDraftKeys);
  if (only_decodes_) drafting_seconds_ = seconds_since(start_);
  return {};
}

std::span<const Step> Speculator::update(std::span<const Samples> samples) {
  if (steps_.front().pass == Pass::kDraftKeys) return prepare(Pass::kFirstDraft);
  for (size_t rank = 0; rank < ranks_.size(); ++rank)
    ranks_[rank].drafter().add_drafts(samples[rank]);
  return prepare(Pass::kLaterDraft);
}

std::span<const Step> Speculator::prepare(Pass pass) {
  for (size_t rank = 0; rank < ranks_.size(); ++rank)
    ranks_[rank].drafter().prepare(pass, steps_[rank]);
  if (only_decodes_) drafting_seconds_ = seconds_since(start_);
  const std::span<const Step> steps = finish_steps(steps_, tp_size_);
  return steps.empty() && pass == Pass::kDraftKeys ? prepare(Pass::kFirstDraft) : steps;
}

void Speculator::record_acceptance(double step_seconds) {
  int sequences = 0;
  int drafted = 0;
  int accepted = 0;
  for (const RankScheduler& rank : ranks_) {
    for (const ScheduledSequence& scheduled : rank.batch()) {
      ++sequences;
      if (scheduled.drafts == 0) continue;
      drafted += scheduled.drafts;
      accepted += scheduled.kept_rows() - 1;
      scheduled.sequence->acceptance.observe(scheduled.drafts, scheduled.kept_rows() - 1);
    }
  }
  drafted_tokens_ += drafted;
  accepted_tokens_ += accepted;
  const double seconds = std::exchange(drafting_seconds_, 0) + step_seconds;
  if (only_decodes_) budget_.observe(sequences, drafted, accepted, seconds);
}

}  // namespace sluice
