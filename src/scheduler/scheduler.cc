#include "scheduler/scheduler.h"

#include "scheduler/outputs.h"

namespace sluice {

Scheduler::Scheduler(const Plan& plan)
    : vocab_size_(plan.vocab_size),
      pacer_(plan.limits),
      speculator_(plan, ranks_),
      steps_(make_steps(plan)) {
  for (int rank = 0; rank < plan.ranks; ++rank) ranks_.emplace_back(plan.limits);
  if (plan.execution.async_scheduling) steps_ahead_ = make_steps(plan);
}

void Scheduler::add(Sequence& sequence) {
  const auto cost = [&](RankScheduler& rank) { return rank.cost_of(sequence); };
  std::ranges::min_element(ranks_, {}, cost)->add(sequence);
}

void Scheduler::free_finished() {
  for (RankScheduler& rank : ranks_) rank.free_finished();
}

std::span<const Step> Scheduler::schedule() {
  start_ = Clock::now();
  // Ranks step together, so decoding on any of them is slowed by the prompts of all.
  const bool is_paced = std::ranges::any_of(ranks_, &RankScheduler::has_interactive_decode);
  max_prompt_rows_ = 0;
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    ranks_[rank].schedule(pacer_.prompt_rows(), is_paced, steps_[rank]);
    max_prompt_rows_ = std::max(max_prompt_rows_, ranks_[rank].prompt_rows());
  }
  return finish_steps(steps_);
}

std::span<const Step> Scheduler::schedule_ahead() {
  is_ahead_ = !steps_ahead_.empty() && ranks_.front().schedule_ahead(steps_ahead_.front());
  return is_ahead_ ? finish_steps(steps_ahead_) : std::span<const Step>();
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
  ++totals_.steps;
  pacer_.observe(max_prompt_rows_, seconds_since(start_));
  if (is_ahead_) {
    steps_.swap(steps_ahead_);
    start_ = Clock::now();
    max_prompt_rows_ = 0;
  }
  return {};
}

EngineStats Scheduler::stats() const {
  EngineStats stats = totals_;
  stats.drafted_tokens = speculator_.drafted_tokens();
  stats.accepted_tokens = speculator_.accepted_tokens();
  for (const RankScheduler& rank : ranks_) rank.add_stats_to(stats);
  return stats;
}

}  // namespace sluice
