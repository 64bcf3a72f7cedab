#include "scheduler/scheduler.h"

#include <functional>

#include "scheduler/outputs.h"

namespace sluice {

Scheduler::Scheduler(const Plan& plan)
    : vocab_size_(plan.vocab_size),
      tp_size_(plan.tp_size),
      pacer_(plan.limits),
      speculator_(plan, ranks_),
      steps_(make_steps(plan)) {
  for (int group = 0; group < plan.groups(); ++group) ranks_.emplace_back(plan.limits);
  if (plan.execution.async_scheduling) steps_ahead_ = make_steps(plan);
}

void Scheduler::add(Sequence& sequence) {
  if (suspect_ != nullptr) return held_back_.push_back(&sequence);
  const auto cost = [&](RankScheduler& rank) { return rank.cost_of(sequence); };
  std::ranges::min_element(ranks_, {}, cost)->add(sequence);
}

void Scheduler::free_finished() {
  for (RankScheduler& rank : ranks_) rank.free_finished();
  if (suspect_ == nullptr) return;
  held_back_.remove_if(std::mem_fn(&Sequence::settle));
  if (suspect_->finished() || !suspect_->lost_steps.is_suspect()) reassign();
}

bool Scheduler::recover(bool was_killed) {
  std::vector<ScheduledSequence> lost;
  for (const RankScheduler& rank : ranks_) {
    if (is_in_step_) std::ranges::copy(rank.batch(), std::back_inserter(lost));
  }
  bool has_culprit = false;
  for (const ScheduledSequence& scheduled : lost) {
    Sequence& sequence = *scheduled.sequence;
    const int end = sequence.computed + scheduled.rows - scheduled.drafts;
    if (sequence.finished() ||
        !sequence.lost_steps.add(sequence.computed, end, lost.size() == 1, was_killed))
      continue;
    sequence.finish_reason = FinishReason::kError;
    sequence.error = "a rank died twice at the same place in this request, so it was given up";
    has_culprit = true;
  }
  for (RankScheduler& rank : ranks_) rank.drop_caches();
  is_in_step_ = is_drafting_ = is_ahead_ = false;
  reassign();
  return has_culprit;
}

void Scheduler::reassign() {
  RankScheduler::Queue all;
  for (RankScheduler& rank : ranks_) all.splice(all.end(), rank.take_sequences());
  all.splice(all.end(), held_back_);
  all.remove_if(std::mem_fn(&Sequence::settle));
  suspect_ = nullptr;
  const auto suspect = std::ranges::find_if(
      all, [](const Sequence* sequence) { return sequence->lost_steps.is_suspect(); });
  if (suspect != all.end()) {
    add(**suspect);
    suspect_ = *suspect;
    all.erase(suspect);
  }
  for (Sequence* sequence : all) add(*sequence);
}

std::span<const Step> Scheduler::schedule() {
  start_ = Clock::now();
  is_in_step_ = true;
  // Ranks step together, so decoding on any of them is slowed by the prompts of all.
  const bool is_paced = std::ranges::any_of(ranks_, &RankScheduler::has_interactive_decode);
  max_prompt_rows_ = 0;
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    ranks_[rank].schedule(pacer_.prompt_rows(), is_paced, steps_[rank]);
    max_prompt_rows_ = std::max(max_prompt_rows_, ranks_[rank].prompt_rows());
  }
  return finish_steps(steps_, tp_size_);
}

std::span<const Step> Scheduler::schedule_ahead() {
  is_ahead_ = !steps_ahead_.empty() && ranks_.front().schedule_ahead(steps_ahead_.front());
  return is_ahead_ ? finish_steps(steps_ahead_, tp_size_) : std::span<const Step>();
}

std::span<const Step> Scheduler::update(std::span<const Samples> samples) {
  for (size_t rank = 0; rank < ranks_.size() && !is_drafting_; ++rank) {
    totals_.generated_tokens +=
        process_samples(ranks_[rank].batch(), steps_[rank], samples[rank], vocab_size_);
  }
  const std::span<const Step> draft_steps =
      is_drafting_ ? speculator_.update(samples)
                   : speculator_.propose(max_prompt_rows_ == 0, seconds_since(start_));
  is_drafting_ = !draft_steps.empty();
  if (is_drafting_) return draft_steps;

  for (RankScheduler& rank : ranks_) rank.complete();
  is_in_step_ = is_ahead_;
  ++totals_.steps;
  pacer_.observe(max_prompt_rows_, seconds_since(start_));
  if (is_ahead_) {
    steps_.swap(steps_ahead_);
    start_ = Clock::now();
    max_prompt_rows_ = 0;
  }
  return {};
}

std::vector<SequenceImage*> Scheduler::take_wanted_images() {
  std::vector<SequenceImage*> images;
  for (RankScheduler& rank : ranks_) rank.take_wanted_images(images);
  return images;
}

void Scheduler::use_disk(const DiskTier::Shared& shared) {
  for (int group = 0; RankScheduler & rank : ranks_) rank.use_disk(shared, group++);
}

bool Scheduler::work_on_disk(bool is_beside_steps) {
  bool has_worked = false;
  for (RankScheduler& rank : ranks_)
    has_worked |= rank.disk() != nullptr && rank.disk()->work(is_beside_steps);
  return has_worked;
}

EngineStats Scheduler::stats() const {
  EngineStats stats = totals_;
  stats.waiting = static_cast<int>(held_back_.size());
  stats.drafted_tokens = speculator_.drafted_tokens();
  stats.accepted_tokens = speculator_.accepted_tokens();
  for (const RankScheduler& rank : ranks_) rank.add_stats_to(stats);
  return stats;
}

}  // namespace sluice
