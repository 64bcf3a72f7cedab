#include "engine/scheduler.h"

#include <deque>
#include <set>

#include "base/numbers.h"
#include "support/matchers.h"

namespace sluice {
namespace {

// Plays the part of the step loop, with no model.
class Scheduling : public testing::Test {
 protected:
  void start(int sequences, int batched_tokens, int pages) {
    limits_ = {.max_model_len = pages * kPageTokens,
               .max_sequences = sequences,
               .max_batched_tokens = batched_tokens,
               .max_outputs = std::min(sequences, batched_tokens),
               .kv_pages = pages,
               .state_slots = sequences};
    scheduler_ = std::make_unique<Scheduler>(limits_);
  }

  Sequence& add(int prompt_length, int output_length) {
    Sequence& sequence = sequences_.emplace_back();
    sequence.tokens.resize(prompt_length);
    sequence.prompt_length = prompt_length;
    sequence.max_length = prompt_length + output_length;
    scheduler_->add(sequence);
    return sequence;
  }

  // Returns the rows of each sequence in the step.
  std::vector<int> step() {
    check(scheduler_->schedule());
    std::vector<int> rows;
    for (const Scheduled& share : scheduler_->scheduled()) {
      Sequence& sequence = *share.sequence;
      rows.push_back(share.rows);
      sequence.computed += share.rows;
      EXPECT_EQ(share.outputs, sequence.computed == sequence.length() ? 1 : 0);
      if (share.outputs > 0) sequence.tokens.push_back(0);
      if (sequence.length() == sequence.max_length) sequence.finish_reason = FinishReason::kLength;
    }
    scheduler_->retire();
    return rows;
  }

  bool idle() const { return scheduler_->idle(); }

 private:
  // What back ends rely on.
  void check(const Step& step) const {
    EXPECT_LE(step.rows(), limits_.max_batched_tokens);
    EXPECT_LE(step.outputs(), limits_.max_outputs);
    for (const StepSequence& sequence : step.sequences) {
      const int first = step.positions[sequence.first_row];
      EXPECT_EQ(sequence.has_initial_state, first > 0);
      EXPECT_EQ(sequence.state_writes.back().position, first + sequence.rows - 1);
      EXPECT_GE(std::ssize(sequence.pages) * kPageTokens, first + sequence.rows);
    }
    std::set<int> pages;
    std::set<int> slots;
    for (const Sequence& sequence : sequences_) {
      if (sequence.slot < 0) continue;
      EXPECT_TRUE(sequence.slot < limits_.state_slots && slots.insert(sequence.slot).second);
      for (const int page : sequence.pages) {
        EXPECT_TRUE(page < limits_.kv_pages && pages.insert(page).second);
      }
    }
  }

  Limits limits_;
  std::deque<Sequence> sequences_;
  std::unique_ptr<Scheduler> scheduler_;
};

TEST_F(Scheduling, SplitsALongPromptAndFillsTheStep) {
  start(4, 10, 8);
  add(23, 3);
  add(12, 1);
  EXPECT_EQ(step(), (std::vector{10}));
  EXPECT_EQ(step(), (std::vector{10}));
  EXPECT_EQ(step(), (std::vector{3, 7}));
  EXPECT_EQ(step(), (std::vector{1, 5}));
  EXPECT_EQ(step(), (std::vector{1}));
  EXPECT_TRUE(idle());
}

TEST_F(Scheduling, LaterArrivalsWaitInOrder) {
  start(4, 256, 3);
  add(70, 2);
  add(80, 1);
  add(5, 1);  // would fit at once, but must not starve the one before it
  EXPECT_EQ(step(), (std::vector{70}));
  EXPECT_EQ(step(), (std::vector{1}));
  EXPECT_EQ(step(), (std::vector{80, 5}));
}

TEST_F(Scheduling, TheLatestArrivalGivesWayAndIsComputedAgain) {
  start(4, 256, 2);
  add(64, 2);
  add(10, 2);
  EXPECT_EQ(step(), (std::vector{64, 10}));
  EXPECT_EQ(step(), (std::vector{1}));
  EXPECT_EQ(step(), (std::vector{11}));
  EXPECT_TRUE(idle());
}

TEST_F(Scheduling, CancellingFreesTheSlot) {
  start(1, 256, 4);
  Sequence& running = add(3, 100);
  Sequence& waiting = add(4, 100);
  add(5, 1);
  running.cancelled = waiting.cancelled = true;
  step();
  EXPECT_EQ(running.finish_reason, FinishReason::kCancelled);
  EXPECT_EQ(waiting.finish_reason, FinishReason::kCancelled);
  EXPECT_EQ(step(), (std::vector{5}));
}

TEST_F(Scheduling, AnyWorkloadProgressesAtEveryStepAndLeaksNothing) {
  uint64_t state = 0;
  const auto up_to = [&](int most) { return 1 + static_cast<int>(mix_bits(state++) % most); };
  for (int round = 0; round < 20; ++round) {
    const int pages = up_to(5);
    const int context = pages * kPageTokens;
    start(up_to(5), up_to(90), pages);
    for (int i = 0; i < 8; ++i) {
      const int prompt_length = up_to(context / 2);
      add(prompt_length, up_to(context - prompt_length));
    }
    add(context - 1, 1);  // needs every page back
    while (!idle()) ASSERT_FALSE(step().empty()) << "round " << round;
  }
}

}  // namespace
}  // namespace sluice
