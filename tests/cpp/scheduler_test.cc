#include "scheduler/rank_scheduler.h"

#include "scheduler/pacer.h"
#include "support/matchers.h"
#include "support/tiny_model.h"
#include "support/toy_rank.h"

namespace sluice {
namespace {

using test::random_tokens;
using test::ToyRank;

TEST(Scheduling, DecodesFirstAndFillsTheStep) {
  ToyRank rank(ToyRank::limits(4, 10, 8));
  rank.add(random_tokens(13), 3);
  EXPECT_EQ(rank.step(), (std::vector{10}));
  rank.add(random_tokens(18), 1);
  EXPECT_EQ(rank.step(), (std::vector{3, 7}));
  EXPECT_EQ(rank.step(), (std::vector{1, 9}));
  EXPECT_EQ(rank.step(), (std::vector{1, 2}));
  EXPECT_TRUE(rank.idle());
}

TEST(Scheduling, AShortPromptOvertakesALongOneAndThenStreams) {
  ToyRank rank(ToyRank::limits(4, 100, 32));
  rank.add(random_tokens(1000), 1);
  constexpr int kPacedRows = 30;
  EXPECT_EQ(rank.step(kPacedRows), (std::vector{100}));
  rank.add(random_tokens(20), 2);
  EXPECT_EQ(rank.step(kPacedRows), (std::vector{20, 10}));
  EXPECT_EQ(rank.step(kPacedRows), (std::vector{1, 30}));
  EXPECT_EQ(rank.step(kPacedRows), (std::vector{100}));
}

TEST(Scheduling, ShortPromptsCannotStarveALongOne) {
  ToyRank rank(ToyRank::limits(4, 40, 32));
  const Sequence& oldest = rank.add(random_tokens(500), 1);
  for (int step = 0; step < 50; ++step) {
    rank.add(random_tokens(40, step), 1);
    rank.step();
  }
  EXPECT_TRUE(oldest.finished());
}

TEST(Scheduling, LaterArrivalsWaitInOrder) {
  ToyRank rank(ToyRank::limits(4, 256, 3));
  rank.add(random_tokens(70), 2);
  rank.add(random_tokens(80), 1);
  rank.add(random_tokens(5), 1);  // would fit at once, but must not starve the one before it
  EXPECT_EQ(rank.step(), (std::vector{70}));
  EXPECT_EQ(rank.step(), (std::vector{1}));
  EXPECT_EQ(rank.step(), (std::vector{5, 80}));
}

TEST(Scheduling, TheLatestArrivalGivesWayAndIsComputedAgain) {
  ToyRank rank(ToyRank::limits(4, 256, 2));
  rank.add(random_tokens(64), 2);
  rank.add(random_tokens(10), 2);
  EXPECT_EQ(rank.step(), (std::vector{10, 64}));
  EXPECT_EQ(rank.step(), (std::vector{1}));
  EXPECT_EQ(rank.step(), (std::vector{11}));
  EXPECT_TRUE(rank.idle());
  EXPECT_EQ(rank.stats().preemptions, 1);
}

TEST(Scheduling, CancellingFreesTheSlot) {
  ToyRank rank(ToyRank::limits(1, 256, 4));
  Sequence& running = rank.add(random_tokens(3), 100);
  Sequence& waiting = rank.add(random_tokens(4), 100);
  rank.add(random_tokens(5), 1);
  running.cancelled = waiting.cancelled = true;
  rank.step();
  EXPECT_EQ(running.finish_reason, FinishReason::kCancelled);
  EXPECT_EQ(waiting.finish_reason, FinishReason::kCancelled);
  EXPECT_EQ(rank.step(), (std::vector{5}));
}

// The rows that a pacer settles on, where decoding takes `fixed` seconds and each row 10 ms more.
int paced_rows(int target_ms, double fixed) {
  Pacer pacer({.max_batched_tokens = 1024, .inter_token_ms = target_ms});
  pacer.observe(0, fixed);
  pacer.observe(3, fixed + 0.03);
  for (int step = 0; step < 12; ++step)
    pacer.observe(pacer.prompt_rows(), fixed + 0.01 * pacer.prompt_rows());
  return pacer.prompt_rows();
}

TEST(Pacing, FillsMostOfTheLatencyAndNoMore) {
  using testing::AllOf, testing::Ge, testing::Le;
  EXPECT_THAT(paced_rows(1000, 0.2), AllOf(Ge(55), Le(80)));
  EXPECT_THAT(paced_rows(4000, 0.2), AllOf(Ge(280), Le(380)));
  EXPECT_EQ(paced_rows(60'000, 0.2), 1024);
  EXPECT_EQ(paced_rows(0, 0.2), 1024);
}

TEST(Pacing, GivesPromptsHalfTheTimeIfDecodingAloneIsTooSlow) {
  EXPECT_NEAR(paced_rows(100, 1.5), 150, 5);
}

}  // namespace
}  // namespace sluice
