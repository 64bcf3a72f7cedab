#include "engine/step_loop.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <utility>

#include "engine/orders.h"
#include "engine/outputs.h"

namespace sluice {
namespace {

double seconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

StepLoop::Rank::Rank(const Limits& limits) : scheduler(limits), drafter(limits) {
  wishes.reserve(limits.max_outputs);
}

StepLoop::StepLoop(Checkpoint checkpoint, const Plan& plan, std::unique_ptr<Backend> backend,
                   Transport* transport, const LoadProgress& progress)
    : vocab_size_(checkpoint.spec.vocab_size),
      speculation_(plan.speculation),
      transport_(transport),
      backend_(std::move(backend)),
      decoder_(*backend_, checkpoint, plan, progress),
      factory_(vocab_size_, plan.limits, checkpoint.sampling_defaults),
      readout_(plan.limits.max_outputs, vocab_size_),
      pacer_(plan.limits),
      draft_budget_(plan.speculation.tokens, plan.ranks * plan.limits.max_sequences) {
  if (std::getenv("SLUICE_ALWAYS_DRAFT") != nullptr) speculation_.adapts = false;
  ranks_.reserve(plan.ranks);
  for (int rank = 0; rank < plan.ranks; ++rank) ranks_.emplace_back(plan.limits);
}

void StepLoop::add(Sequence& sequence) {
  const auto cost = [&](Rank& rank) { return rank.scheduler.cost_of(sequence); };
  std::ranges::min_element(ranks_, {}, cost)->scheduler.add(sequence);
}

bool StepLoop::idle() const {
  return std::ranges::all_of(ranks_, [](const Rank& rank) { return rank.scheduler.idle(); });
}

void StepLoop::retire() {
  for (Rank& rank : ranks_) rank.scheduler.retire();
}

bool StepLoop::step() {
  const auto start = std::chrono::steady_clock::now();
  // Ranks step together, so a stream on any of them is slowed by the prompts of all.
  const bool is_paced =
      std::ranges::any_of(ranks_, [](const Rank& rank) { return rank.scheduler.is_streaming(); });
  int most_prompt_rows = 0;
  const auto schedule = [&](Rank& rank) {
    Step& step = rank.scheduler.schedule(pacer_.prompt_rows(), is_paced);
    list_wishes(rank.scheduler.scheduled(), rank.wishes);
    most_prompt_rows = std::max(most_prompt_rows, rank.scheduler.prompt_rows());
    return Job{&step, &rank.wishes};
  };
  const auto take = [&](Rank& rank, const Readings& readings) {
    generated_tokens_ += deliver(rank.scheduler.scheduled(), rank.wishes, readings, vocab_size_);
  };
  if (!run_pass(schedule, take)) return false;

  if (speculation_.tokens > 0) speculate(most_prompt_rows == 0, seconds_since(start));
  for (Rank& rank : ranks_) rank.scheduler.complete();
  ++steps_;
  pacer_.observe(most_prompt_rows, seconds_since(start));
  return true;
}

bool StepLoop::run_pass(FunctionRef<Job(Rank&)> prepare,
                        FunctionRef<void(Rank&, const Readings&)> take) {
  int most_rows = 0;
  for (Rank& rank : ranks_) {
    rank.job = prepare(rank);
    most_rows = std::max(most_rows, rank.job.step->rows());
  }
  if (most_rows == 0) return false;
  for (Rank& rank : ranks_) rank.job.step->most_rows = most_rows;
  for (int rank = 1; rank < ranks(); ++rank) {
    message_.clear();
    put_step(*ranks_[rank].job.step, *ranks_[rank].job.wishes, message_);
    message_.send(*transport_, rank);
  }

  Rank& front = ranks_.front();
  take(front, readout_.read(*backend_, decoder_.forward(*front.job.step), *front.job.wishes));
  for (int rank = 1; rank < ranks(); ++rank) {
    message_.receive(*transport_, rank);
    take(ranks_[rank], take_readings(message_));
  }
  return true;
}

// Beside a prompt there is no telling what drafts cost, so there are none.
void StepLoop::speculate(bool only_decodes, double step_seconds) {
  const auto start = std::chrono::steady_clock::now();
  int sequences = 0;
  int drafted = 0;
  int accepted = 0;
  for (const Rank& rank : ranks_) {
    for (const Scheduled& share : rank.scheduler.scheduled()) {
      ++sequences;
      if (share.drafts == 0) continue;
      drafted += share.drafts;
      accepted += share.kept_rows() - 1;
      share.sequence->acceptance.observe(share.drafts, share.kept_rows() - 1);
    }
  }
  drafted_tokens_ += drafted;
  accepted_tokens_ += accepted;
  if (only_decodes)
    draft_budget_.observe(sequences, drafted, accepted, drafting_seconds_ + step_seconds);

  const auto wanted = [&](const Sequence& sequence) {
    if (!only_decodes) return 0;
    return speculation_.adapts ? draft_budget_.drafts_for(sequence.acceptance)
                               : speculation_.tokens;
  };
  for (Rank& rank : ranks_) rank.drafter.choose(rank.scheduler, wanted);
  if (speculation_.uses_head) {
    run_draft_pass(Pass::kDraftKeys);
    for (Pass pass = Pass::kFirstDraft; run_draft_pass(pass);) pass = Pass::kLaterDraft;
  } else {
    for (Rank& rank : ranks_) rank.drafter.look_up();
  }
  drafting_seconds_ = only_decodes ? seconds_since(start) : 0;
}

bool StepLoop::run_draft_pass(Pass pass) {
  const auto prepare = [&](Rank& rank) {
    rank.drafter.prepare(pass, rank.scheduler.scheduled());
    return Job{&rank.drafter.step, &rank.drafter.wishes};
  };
  return run_pass(prepare,
                  [](Rank& rank, const Readings& readings) { rank.drafter.take(readings); });
}

EngineStats StepLoop::stats() const {
  EngineStats stats;
  stats.steps = steps_;
  stats.generated_tokens = generated_tokens_;
  stats.drafted_tokens = drafted_tokens_;
  stats.accepted_tokens = accepted_tokens_;
  for (const Rank& rank : ranks_) rank.scheduler.add_stats_to(stats);
  return stats;
}

std::vector<std::vector<int64_t>> StepLoop::expert_load() {
  std::vector<std::vector<int64_t>> load = decoder_.expert_load();
  for (int rank = 1; rank < ranks(); ++rank) {
    message_.clear();
    message_.put(Order::kExpertLoad);
    message_.send(*transport_, rank);
    message_.receive(*transport_, rank);
    for (std::vector<int64_t>& layer : load)
      std::ranges::transform(layer, message_.take_array<int64_t>(), layer.begin(), std::plus());
  }
  return load;
}

}  // namespace sluice
