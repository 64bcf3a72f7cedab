// The whole scheduler with no device: a toy model that sees nothing but copies of the steps.

#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <random>

#include "base/numbers.h"
#include "scheduler/scheduler.h"
#include "scheduler/sequence_factory.h"

namespace sluice {
namespace {

constexpr int kToyVocabulary = 3;  // so that drafts are often right

uint64_t hash_after(uint64_t prefix, Token token) { return mix_bits(prefix + token + 1); }
Token token_after(uint64_t prefix) { return static_cast<Token>(prefix % kToyVocabulary); }

// Pages and states hold the hashes of prefixes, and the next token follows from the hash.
class ToyModel {
 public:
  explicit ToyModel(const Limits& limits)
      : cells_(size_t{1} * limits.kv_pages * kPageTokens), states_(limits.state_slots) {}

  Samples run(const Step& step) {
    std::vector<uint64_t> hashes(step.rows(), ++steps_);  // the MTP head only guesses
    for (const PageCopy& copy : step.page_copies)
      std::copy_n(&cells_[copy.from * kPageTokens], kPageTokens, &cells_[copy.to * kPageTokens]);
    for (const StepSequence& sequence : step.sequences) {
      if (step.pass == Pass::kModel) run_sequence(step, sequence, hashes);
    }
    tokens_.clear();
    for (const int row : step.output_rows) tokens_.push_back(token_after(hashes[row]));
    return {tokens_, {}, {}};
  }

 private:
  void run_sequence(const Step& step, const StepSequence& sequence, std::span<uint64_t> hashes) {
    const auto cell = [&](int at) -> uint64_t& {
      return cells_.at(step.pages_of(sequence)[at / kPageTokens] * kPageTokens + at % kPageTokens);
    };
    uint64_t hash = sequence.has_initial_state ? states_.at(sequence.read_slot) : 0;
    if (sequence.has_initial_state) {
      EXPECT_EQ(cell(step.positions[sequence.first_row] - 1), hash);
    }
    for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
      const Token token = step.tokens[row] == kPendingToken ? tokens_.at(row) : step.tokens[row];
      cell(step.positions[row]) = hashes[row] = hash = hash_after(hash, token);
      for (const StateWrite& write : step.state_writes_of(sequence)) {
        if (write.position == step.positions[row]) states_.at(write.slot) = hash;
      }
    }
  }

  std::vector<uint64_t> cells_;
  std::vector<uint64_t> states_;
  std::vector<Token> tokens_;
  uint64_t steps_ = 0;
};

Plan toy_plan(int ranks, bool uses_head) {
  Plan plan;
  plan.vocab_size = kToyVocabulary;
  plan.ranks = ranks;
  plan.speculation.tokens = 3;
  plan.speculation.adapts = false;
  plan.speculation.uses_head = uses_head;
  plan.limits = {.max_model_len = 300,
                 .max_sequences = 3,
                 .max_batched_tokens = 50,
                 .max_outputs = 12,
                 .kv_pages = 6,
                 .state_slots = 12,
                 .draft_slots = 5,
                 .caches_prefixes = true,
                 .cache_lookahead = uses_head ? 1 : 0};
  return plan;
}

void run_iteration(Scheduler& scheduler, std::vector<ToyModel>& models) {
  for (std::span<const Step> steps = scheduler.schedule(); !steps.empty();) {
    const std::vector<Step> copies(steps.begin(), steps.end());
    std::vector<Samples> samples;
    for (const Step& step : copies) {
      EXPECT_EQ(step.max_rank_rows, std::ranges::max(copies, {}, &Step::rows).rows());
      samples.push_back(models.at(samples.size()).run(step));
    }
    steps = scheduler.update(samples);
  }
  scheduler.free_finished();
}

void expect_own_tokens(const Sequence& sequence) {
  uint64_t hash = 0;
  for (int at = 0; at < sequence.length(); ++at) {
    ASSERT_TRUE(at < sequence.prompt_length || sequence.tokens[at] == token_after(hash));
    hash = hash_after(hash, sequence.tokens[at]);
  }
}

TEST(Scheduling, OnAnyRanksWithDraftsAndPreemptionGivesTheModelsOwnTokens) {
  for (const auto& [ranks, uses_head] : {std::pair(1, false), {1, true}, {3, false}, {3, true}}) {
    const Plan plan = toy_plan(ranks, uses_head);
    Scheduler scheduler(plan);
    std::vector models(ranks, ToyModel(plan.limits));
    std::vector<std::unique_ptr<Sequence>> sequences;
    std::minstd_rand random(ranks);
    for (int index = 0; index < 40; ++index) {
      Request request;
      if (index % 2 == 1) request.prompt = sequences[random() % index]->tokens;
      request.prompt.resize(std::min<size_t>(request.prompt.size(), 100));
      for (int left = 1 + random() % 90; left > 0; --left)
        request.prompt.push_back(random() % kToyVocabulary);
      request.params.max_tokens = 1 + random() % 100;
      scheduler.add(*sequences.emplace_back(SequenceFactory(plan).for_generation(request)));
      run_iteration(scheduler, models);
    }
    while (!scheduler.idle()) run_iteration(scheduler, models);

    for (const auto& sequence : sequences) {
      ASSERT_EQ(sequence->length(), sequence->max_length);
      expect_own_tokens(*sequence);
    }
    const EngineStats stats = scheduler.stats();
    EXPECT_GT(std::min({stats.accepted_tokens, stats.preemptions, stats.cached_tokens}), 0);
    EXPECT_EQ(stats.used_pages + stats.used_slots, 0);
  }
}

// A rank dies in every step that has the poison, and at random in others, also while drafting.
TEST(Scheduling, AfterLostRanksOnlyTheRequestsThatKillThemFail) {
  constexpr Token kPoison = kToyVocabulary;
  Plan plan = toy_plan(2, /*uses_head=*/true);
  plan.vocab_size = kPoison + 1;
  Scheduler scheduler(plan);
  std::vector models(plan.ranks, ToyModel(plan.limits));
  std::minstd_rand random(1);
  int quiet_steps = 0;
  int poisonings = 0;
  const auto iterate = [&] {
    for (std::span<const Step> steps = scheduler.schedule(); !steps.empty();) {
      const bool is_poisoned = std::ranges::any_of(steps, [&](const Step& step) {
        return step.pass == Pass::kModel && std::ranges::count(step.tokens, kPoison) > 0;
      });
      poisonings += is_poisoned ? 1 : 0;
      if (is_poisoned || (++quiet_steps > 60 && random() % 20 == 0)) {
        quiet_steps = 0;
        models.assign(plan.ranks, ToyModel(plan.limits));
        scheduler.recover(/*was_killed=*/!is_poisoned);
        break;
      }
      std::vector<Samples> samples;
      for (const Step& step : steps) samples.push_back(models.at(samples.size()).run(step));
      steps = scheduler.update(samples);
    }
    scheduler.free_finished();
  };
  std::vector<std::unique_ptr<Sequence>> sequences;
  for (int index = 0; index < 60; ++index) {
    Request request;
    for (int left = 1 + random() % 90; left > 0; --left)
      request.prompt.push_back(random() % kToyVocabulary);
    if (index % 10 == 5) request.prompt[random() % request.prompt.size()] = kPoison;
    request.params.max_tokens = 1 + random() % 60;
    scheduler.add(*sequences.emplace_back(SequenceFactory(plan).for_generation(request)));
    iterate();
  }
  while (!scheduler.idle()) iterate();

  for (size_t index = 0; index < sequences.size(); ++index) {
    EXPECT_EQ(sequences[index]->finish_reason,
              index % 10 == 5 ? FinishReason::kError : FinishReason::kLength)
        << index;
    expect_own_tokens(*sequences[index]);
  }
  EXPECT_LE(poisonings, 3 * 6);
  EXPECT_EQ(scheduler.stats().used_pages + scheduler.stats().used_slots, 0);
}

// Sequences end by length, by cancellation, and by a stop token or an error that shows only after
// the next step has begun. Later ones resume from what those left in the cache.
TEST(Scheduling, AheadOfTheSamplesGivesTheModelsOwnTokens) {
  Plan plan = toy_plan(1, false);
  plan.speculation.tokens = plan.limits.draft_slots = 0;
  plan.execution.async_scheduling = true;
  Scheduler scheduler(plan);
  ToyModel model(plan.limits);
  std::minstd_rand random(1);
  std::vector<std::unique_ptr<Sequence>> sequences;
  std::deque<std::vector<Token>> queued;
  int steps_ahead = 0;
  const auto submit = [&](std::span<const Step> steps) {
    if (steps.empty()) return false;
    const std::span<const Token> tokens = model.run(steps.front()).tokens;
    queued.emplace_back(tokens.begin(), tokens.end());
    if (random() % 300 == 0) queued.back().front() = kNoToken;
    return true;
  };
  const auto iterate = [&] {
    if (!scheduler.is_ahead() && !submit(scheduler.schedule())) return;
    steps_ahead += submit(scheduler.schedule_ahead()) ? 1 : 0;
    const Samples samples = {queued.front(), {}, {}};
    scheduler.update({&samples, 1});
    queued.pop_front();
    scheduler.free_finished();
  };
  for (int index = 0; index < 300; ++index) {
    Request request;
    if (index % 2 == 1) request.prompt = sequences[index - 1 - random() % 2 % index]->tokens;
    if (request.prompt.size() > 150) request.prompt.clear();
    for (int left = 1 + random() % 30; left > 0; --left)
      request.prompt.push_back(random() % kToyVocabulary);
    request.params.max_tokens = 1 + random() % 110;
    scheduler.add(*sequences.emplace_back(SequenceFactory(plan).for_generation(request)));
    for (int left = random() % 70; left > 0; --left) iterate();
    if (index % 3 == 0) sequences.back()->stop_tokens = {1};
    if (index % 7 == 0) sequences.back()->cancelled = true;
  }
  while (!scheduler.idle()) iterate();

  std::map<FinishReason, int> endings;
  for (const auto& sequence : sequences) {
    ++endings[sequence->finish_reason];
    EXPECT_LE(sequence->length(), sequence->max_length);
    expect_own_tokens(*sequence);
  }
  const EngineStats stats = scheduler.stats();
  EXPECT_EQ(endings.size(), 4);
  EXPECT_GT(steps_ahead, stats.steps / 2);
  EXPECT_GT(std::min(stats.preemptions, stats.cached_tokens), 0);
  EXPECT_EQ(stats.used_pages + stats.used_slots, 0);
}

}  // namespace
}  // namespace sluice
