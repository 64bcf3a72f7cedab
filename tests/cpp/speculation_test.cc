// Drafts change when tokens are computed, and nothing else.

#include <cmath>

#include "backend/cpu/cpu_backend.h"
#include "base/numbers.h"
#include "scheduler/drafter.h"
#include "support/matchers.h"
#include "support/tiny_model.h"

namespace sluice {
namespace {

using test::random_tokens;
using test::TinyModel;
using testing::ElementsAre;
using testing::IsEmpty;

constexpr Token kOpen = 3;
constexpr Token kClose = 4;
constexpr Token kStop = 5;

// A random head is right often enough only if there are few tokens to choose from.
Request narrow_request(std::vector<Token> prompt, int max_tokens, int variant) {
  Request request = test::sampled_request(std::move(prompt), max_tokens);
  request.params.logit_bias = {{1, 30}, {2, 30}, {kClose, 26}, {kStop, 24}};
  request.params.logprobs = 2;
  if (variant % 3 == 0) request.params.temperature = 0;
  if (variant % 3 == 1) request.params.frequency_penalty = 0.05F;
  if (variant % 4 == 1) request.params.stop_token_ids = {kStop};
  if (variant % 2 == 0)
    request.thinking = {.start = kOpen, .end = kClose, .open = true, .budget = 3 + variant};
  if (request.thinking && variant % 4 == 2) request.thinking->before_end = {1, 2, 9};
  return request;
}

class Speculation : public testing::TestWithParam<bool> {
 protected:
  static Plan plan_with(int drafts) {
    EngineOptions options = TinyModel::options();
    options.num_speculative_tokens = drafts;
    options.max_num_seqs = 4;
    Checkpoint checkpoint = random_checkpoint(test::tiny_config());
    if (!GetParam()) checkpoint.draft.reset();
    Plan plan = make_plan(checkpoint, cpu::find_device(), options);
    plan.speculation.adapts = false;
    return plan;
  }

  static TinyModel load(const Plan& plan) { return {plan, cpu::make_backend(plan)}; }

  // Two turns of several conversations. Returns every token and logprob.
  static std::vector<float> converse(TinyModel& model) {
    std::vector<std::vector<Token>> prompts;
    for (const int length : {1, 5, 62, 63, 64, 120, 30, 9})
      prompts.push_back(random_tokens(length));
    std::vector<float> record;
    for (int turn = 0; turn < 2; ++turn) {
      std::vector<const Sequence*> replies;
      replies.reserve(prompts.size());
      for (const std::vector<Token>& prompt : prompts) {
        const auto variant = static_cast<int>(replies.size());
        replies.push_back(&model.generate(narrow_request(prompt, 70 - variant, variant)));
      }
      model.finish();
      for (size_t index = 0; index < prompts.size(); ++index) {
        prompts[index] = replies[index]->tokens;
        prompts[index].push_back(9);
        record.push_back(static_cast<float>(replies[index]->finish_reason));
        for (const auto& [token, logprob] : replies[index]->output_logprobs.entries)
          record.insert(record.end(), {static_cast<float>(token), logprob});
      }
    }
    return record;
  }

  static void expect_same_conversations(const Plan& plan) {
    TinyModel plain = load(plan_with(0));
    TinyModel drafting = load(plan);
    EXPECT_TRUE(test::same_bits(converse(drafting), converse(plain)));
    const EngineStats stats = drafting.stats();
    EXPECT_GT(stats.accepted_tokens, 20);
    EXPECT_GT(stats.drafted_tokens, stats.accepted_tokens + 20);
    EXPECT_GT(stats.cached_tokens + stats.preemptions, 0);
    EXPECT_EQ(stats.used_pages + stats.used_slots, 0);
  }
};
INSTANTIATE_TEST_SUITE_P(, Speculation, testing::Bool(),
                         [](const auto& with) { return with.param ? "ByHead" : "ByLookup"; });

TEST_P(Speculation, ChangesNoTokenOrLogprob) {
  for (const int drafts : {1, 4}) expect_same_conversations(plan_with(drafts));
}

// After each trigger, two tokens are held to a mask.
TEST_P(Speculation, NorAroundAGrammarsTriggers) {
  static constexpr Token kTrigger = kClose;
  static constexpr Token kForced = 9;
  const auto run_with = [](int drafts) {
    const Plan plan = plan_with(drafts);
    EngineCore core(plan, std::make_unique<Executor>(random_checkpoint(test::tiny_config()), plan,
                                                     cpu::make_backend(plan)));
    Request request = narrow_request(random_tokens(9), 300, 11);
    request.guided = true;
    request.grammar_triggers = {kTrigger};
    const auto sequence = core.factory.for_generation(request);
    sequence->mask[0] = 1U << kForced;
    for (core.scheduler.add(*sequence); !core.scheduler.idle(); core.scheduler.free_finished()) {
      if (sequence->awaits_mask()) {
        const auto latest = std::span(sequence->tokens).subspan(sequence->length() - 2, 2);
        const bool is_held = std::ranges::count(latest, kTrigger) > 0;
        // A grammar that knows the first of its two tokens, and so the mask for the second.
        const bool looks_ahead = drafts > 0 && latest.back() == kTrigger;
        sequence->guided_drafts.assign(looks_ahead ? 1 : 0, kForced);
        sequence->draft_masks = sequence->mask;
        (is_held ? sequence->has_mask : sequence->allows_any) = true;
      }
      core.iterate();
    }
    EXPECT_EQ(core.scheduler.stats().accepted_tokens > 20, drafts > 0);
    return sequence->tokens;
  };
  const std::vector<Token> plain = run_with(0);
  EXPECT_GT(std::ranges::count(plain, kForced), 4);
  EXPECT_EQ(run_with(4), plain);
}

TEST_P(Speculation, NorWhenPagesSlotsAndRowsRunShort) {
  Plan plan = plan_with(3);
  plan.threads = 5;
  plan.limits.kv_pages = 7;
  plan.limits.draft_slots = 4;
  plan.limits.state_slots = 10;
  plan.limits.max_batched_tokens = plan.limits.max_outputs = 7;
  expect_same_conversations(plan);
}

TEST_P(Speculation, DraftsAfterACacheHitAreThoseOfAColdStart) {
  const auto drafts_of = [](TinyModel& model, const std::vector<Token>& prompt) {
    const Sequence& sequence = model.generate(test::sampled_request(prompt, 60));
    std::vector<Token> drafts;
    while (!sequence.finished()) {
      model.step();
      drafts.insert(drafts.end(), sequence.tokens.end() - sequence.drafted, sequence.tokens.end());
    }
    return std::pair(drafts, sequence.cached_tokens);
  };
  Plan plan = plan_with(3);
  TinyModel cached = load(plan);
  plan.limits.caches_prefixes = false;
  TinyModel cold = load(plan);
  const std::vector<Token> shared = random_tokens(130);
  const int lookahead = plan.limits.cache_lookahead;
  for (const int length : {10, 64, 65, 129}) {
    for (const Token next : {7, 8, 9}) {
      std::vector<Token> prompt(shared.begin(), shared.begin() + length);
      prompt.push_back(next);
      const auto [drafts, resumed] = drafts_of(cached, prompt);
      EXPECT_EQ(drafts, drafts_of(cold, prompt).first) << length;
      EXPECT_TRUE(next == 7 || (resumed > 0 && resumed <= length - lookahead)) << length;
    }
  }
}

TEST(PromptLookup, PrefersTheLongestMatchAndThenTheLatest) {
  const auto after = [](std::vector<Token> tokens) {
    const std::span<const Token> found = look_up_continuation(tokens);
    return std::vector(found.begin(), found.end());
  };
  EXPECT_THAT(after({1, 2, 3, 7, 2, 3, 8, 1, 2, 3}), ElementsAre(7, 2, 3, 8, 1, 2, 3));
  EXPECT_THAT(after({2, 3, 7, 2, 3, 8, 2, 3}), ElementsAre(8, 2, 3));
  EXPECT_THAT(after({5, 5, 5}), ElementsAre(5));
  EXPECT_THAT(after({1, 3, 7, 2, 3}), IsEmpty());
  EXPECT_THAT(after({1}), IsEmpty());
}

// The time per token of a stream whose plain steps take 1, give or take a tenth.
double time_per_token(double right, double draft_cost, int tokens = 20000) {
  uint64_t draws = 0;
  const auto draw = [&] { return static_cast<double>(mix_bits(++draws) % 1000) / 1000; };
  DraftBudget budget(4, 1);
  Acceptance acceptance;
  double total = 0;
  int made = 0;
  for (int drafts = 0; made < tokens; drafts = budget.drafts_for(acceptance)) {
    int accepted = 0;
    while (accepted < drafts && draw() < right) ++accepted;
    const double seconds = (1 + drafts * draft_cost) * (0.9 + 0.2 * draw());
    if (drafts > 0) acceptance.observe(drafts, accepted);
    budget.observe(1, drafts, accepted, seconds);
    total += seconds;
    made += 1 + accepted;
  }
  return total / made;
}

TEST(DraftBudget, LosesLittleWhateverDraftsCostAndHoweverSeldomTheyAreRight) {
  for (const double right : {0.0, 0.1, 0.3, 0.5, 0.7}) {
    for (const double cost : {0.02, 0.1, 0.35, 0.6, 1.0, 3.0})
      EXPECT_LE(time_per_token(right, cost), 1.015) << right << " right, at " << cost;
  }
}

TEST(DraftBudget, SoonForgetsAStall) {
  DraftBudget budget(4, 1);
  budget.observe(1, 0, 0, 1.0);
  budget.observe(1, 1, 1, 1e4);
  for (int step = 0; step < 400; ++step) budget.observe(1, 0, 0, 1.0);
  EXPECT_GT(budget.drafts_for({}), 0);
}

TEST(DraftBudget, ComesNearTheBestFixedLength) {
  for (const double right : {0.7, 0.9}) {
    for (const double cost : {0.05, 0.2, 0.4}) {
      double best = 1;
      double tokens = 1;
      for (int drafts = 1; drafts <= 4; ++drafts) {
        tokens += std::pow(right, drafts);
        best = std::min(best, (1 + drafts * cost) / tokens);
      }
      EXPECT_LE(time_per_token(right, cost), 1.1 * best) << right << " right, at " << cost;
    }
  }
}

}  // namespace
}  // namespace sluice
