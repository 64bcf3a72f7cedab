#pragma once

#include <deque>

#include "scheduler/draft_budget.h"
#include "scheduler/rank_scheduler.h"

namespace sluice {

// Speculative decoding over all ranks: how far to draft, and the steps of the MTP head that do it.
class Speculator {
 public:
  Speculator(const Plan& plan, std::deque<RankScheduler>& ranks);

  // Call after the samples of the model's steps are processed. Each of these two returns the next
  // steps of the head, or none once the drafts are complete.
  std::span<const Step> propose(bool only_decodes, double step_seconds);
  std::span<const Step> update(std::span<const Samples> samples);

  // For benchmarks: this many for each sequence whatever they gain, or again as many as do gain.
  void fix_drafts(std::optional<int> drafts) { fixed_drafts_ = drafts; }

  int64_t drafted_tokens() const { return drafted_tokens_; }
  int64_t accepted_tokens() const { return accepted_tokens_; }

 private:
  void record_acceptance(double step_seconds);
  std::span<const Step> prepare(Pass pass);

  int max_drafts_;
  std::optional<int> fixed_drafts_;
  int tp_size_;
  std::deque<RankScheduler>& ranks_;
  DraftBudget budget_;
  std::vector<Step> steps_;  // empty without an MTP head
  bool only_decodes_ = false;
  Clock::time_point start_;
  double drafting_seconds_ = 0;  // spent on the next step's drafts
  int64_t drafted_tokens_ = 0;
  int64_t accepted_tokens_ = 0;
};

}  // namespace sluice
