// What the prefix cache saves. That it never gives wrong keys or state is ToyRank's own check.

#include <algorithm>

#include "base/numbers.h"
#include "support/matchers.h"
#include "support/tiny_model.h"
#include "support/toy_rank.h"

namespace sluice {
namespace {

using test::random_tokens;
using test::ToyRank;
using Tokens = std::vector<Token>;

Tokens operator+(Tokens front, const Tokens& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

Tokens message(int length, uint64_t seed) {
  return random_tokens(length - 1, seed) + Tokens{ToyRank::kMessageEnd};
}

ToyRank roomy_rank(int snapshots = 16) {
  return ToyRank(ToyRank::caching_limits(4, 256, 128, snapshots));
}

TEST(PrefixCaching, AFollowUpResumesInTheMiddleOfAPage) {
  ToyRank rank = roomy_rank();
  const Sequence& turn = rank.run(random_tokens(40), 7);
  EXPECT_EQ(turn.cached_tokens, 0);
  EXPECT_EQ(rank.run(turn.tokens + random_tokens(10)).cached_tokens, 46);
}

TEST(PrefixCaching, ARepeatedPromptComputesOnlyItsLastToken) {
  for (const int length : {2, 64, 65, 128, 300}) {
    ToyRank rank = roomy_rank();
    rank.run(random_tokens(length), 20);
    EXPECT_EQ(rank.run(random_tokens(length), 20).cached_tokens, length - 1);
  }
}

TEST(PrefixCaching, QuestionsShareTheirSystemPromptEvenWithFewSnapshots) {
  ToyRank rank = roomy_rank(3);
  for (int question = 0; question < 6; ++question) {
    const Sequence& asked = rank.run(message(300, 1) + message(900, 2 + question), 5);
    EXPECT_EQ(asked.cached_tokens, question == 0 ? 0 : 300);
  }
}

TEST(PrefixCaching, AnEditResumesAtTheEndOfTheMessageBefore) {
  ToyRank rank = roomy_rank();
  Tokens chat = message(50, 1) + message(70, 2) + message(90, 3) + message(30, 4);
  rank.run(chat);
  ++chat[150];
  const Sequence& edited = rank.run(chat);
  EXPECT_EQ(edited.cached_tokens, 120);
  EXPECT_EQ(edited.matched_tokens, 150);
}

TEST(PrefixCaching, ABranchThatTwoRequestsShowServesTheThird) {
  ToyRank rank = roomy_rank();
  const auto ask = [&](Token question) {
    return rank.run(random_tokens(333) + Tokens(50, question)).cached_tokens;
  };
  EXPECT_EQ((std::vector{ask(1), ask(2), ask(3)}), (std::vector{0, 0, 333}));
}

TEST(PrefixCaching, RequestsThatArriveTogetherComputeWhatTheyShareOnce) {
  ToyRank rank = roomy_rank();
  for (const Token question : {1, 2, 3, 4}) rank.add(random_tokens(700) + Tokens(10, question), 1);
  rank.finish();
  EXPECT_EQ(rank.stats().computed_tokens, 700 + 4 * 10);
}

TEST(PrefixCaching, ARetryResumesWhereTheCancelledPrefillStopped) {
  ToyRank rank = roomy_rank();
  Sequence& cancelled = rank.add(random_tokens(1100), 1);
  rank.step();
  rank.step();
  cancelled.cancelled = true;
  rank.step();
  EXPECT_EQ(rank.run(random_tokens(1100)).cached_tokens, 768);
}

TEST(PrefixCaching, ALongPromptHasSnapshotsAtIntervals) {
  ToyRank rank = roomy_rank();
  Tokens prompt = random_tokens(3000);
  rank.run(prompt);
  ++prompt[2500];
  EXPECT_EQ(rank.run(prompt).cached_tokens, 2048);
}

TEST(PrefixCaching, WithoutRecurrentStateAnyTokenIsAResumePoint) {
  Limits limits = ToyRank::caching_limits(2, 256, 16, 0);
  limits.has_state = false;
  ToyRank rank(limits);
  Tokens prompt = random_tokens(300);
  rank.run(prompt);
  ++prompt[201];
  EXPECT_EQ(rank.run(prompt).cached_tokens, 201);
}

// A user speaks, the model calls tools, and the next user message drops all the thinking since.
TEST(PrefixCaching, AnAgentsTurnComputesOnlyWhatChangedEvenWithFewSnapshots) {
  ToyRank rank = roomy_rank(5);
  Tokens without_thinking = message(200, 0);
  Tokens previous;
  uint64_t seed = 1;
  for (int query = 0; query < 3; ++query) {
    Tokens prompt = without_thinking = without_thinking + message(30, seed++);
    for (int call = 0; call < 7; ++call) {
      prompt = prompt + Tokens{5, 6, ToyRank::kThink, 7};
      const Sequence& turn = rank.run(prompt, 60);
      const auto unchanged = std::ranges::mismatch(prompt, previous).in1 - prompt.begin();
      EXPECT_GE(turn.cached_tokens, unchanged - kBranchPointSpacing) << query << ", " << call;
      const Tokens result = Tokens{ToyRank::kMessageEnd} + message(40, seed++);
      previous = turn.tokens;
      prompt = previous + result;
      without_thinking = without_thinking + Tokens{5, 6} + Tokens(20, 8) + result;
    }
  }
}

TEST(PrefixCaching, AFailedStepCachesNothing) {
  ToyRank rank = roomy_rank();
  const Tokens clean = message(100, 1) + random_tokens(30);
  EXPECT_EQ(rank.run(clean + Tokens{ToyRank::kPoison, 1}).finish_reason, FinishReason::kError);
  EXPECT_EQ(rank.stats().cached_pages + rank.stats().cached_slots, 0);
  EXPECT_EQ(rank.run(clean).matched_tokens, 0);
}

TEST(PrefixCaching, TheLeastRecentlyUsedPrefixGoesFirst) {
  ToyRank rank(ToyRank::caching_limits(1, 256, 8, 16));
  for (const int seed : {1, 2, 1, 3}) rank.run(random_tokens(3 * kPageTokens, seed));
  EXPECT_EQ(rank.run(random_tokens(3 * kPageTokens, 1)).cached_tokens, 3 * kPageTokens - 1);
  EXPECT_EQ(rank.run(random_tokens(3 * kPageTokens, 2)).cached_tokens, 0);
}

TEST(PrefixCaching, AnyWorkloadStaysRightProgressesAtEveryStepAndLeaksNothing) {
  uint64_t state = 0;
  const auto below = [&](size_t end) { return static_cast<int>(mix_bits(state++) % end); };
  EngineStats totals;
  for (int round = 0; round < 150 && !HasFailure(); ++round) {
    SCOPED_TRACE(round);
    Limits limits = ToyRank::caching_limits(1 + below(5), 8 + below(150), 1 + below(7), below(8));
    limits.has_state = round % 5 != 0;
    limits.caches_prefixes = round % 7 != 0;
    ToyRank rank(limits);
    std::vector<Sequence*> sequences = {&rank.add({1}, 1)};
    while (sequences.size() < 24) {
      Tokens prompt = sequences[below(sequences.size())]->tokens;
      if (below(2) == 0) prompt.resize(below(prompt.size()));
      prompt = prompt + message(1 + below(80), below(3)) + Tokens(below(2), ToyRank::kThink);
      if (below(10) == 0) prompt.back() = ToyRank::kPoison;
      prompt.resize(std::min<size_t>(prompt.size(), limits.max_model_len - 1));
      sequences.push_back(&rank.add(prompt, 1 + below(70)));
      if (below(6) == 0) sequences[below(sequences.size())]->cancelled = true;
      for (int steps = below(12); steps > 0 && !rank.idle(); --steps)
        ASSERT_FALSE(rank.step(1 + below(200)).empty());
    }
    rank.add(random_tokens(limits.max_model_len - 1, 99), 1);  // needs every page back
    rank.finish();
    const EngineStats stats = rank.stats();
    EXPECT_EQ(stats.used_pages, 0);
    EXPECT_EQ(stats.used_slots, 0);
    totals.cached_tokens += stats.cached_tokens;
    totals.preemptions += stats.preemptions;
  }
  EXPECT_GT(totals.cached_tokens, 10'000);
  EXPECT_GT(totals.preemptions, 50);
}

}  // namespace
}  // namespace sluice
