// A rank that lives on but gets nowhere, against one that is only slow.

#include "executor/stall_watchdog.h"

#include <gmock/gmock.h>

#include <future>

#include "base/progress.h"
#include "base/thread_pool.h"
#include "comm/shared_memory.h"
#include "support/matchers.h"
#include "support/tiny_model.h"

namespace sluice {
namespace {

class Stalls : public testing::Test {
 protected:
  static constexpr std::chrono::milliseconds kSoon{300};
  static constexpr std::chrono::milliseconds kNever = std::chrono::hours(1);

  // It looks without waiting, since a wait would note progress for this whole process.
  void check_group() const {
    group_[0]->wait_until([] { return true; });
  }

  void expect_report(std::chrono::milliseconds nap) const {
    const auto keep_checking = [&] {
      for (;; std::this_thread::sleep_for(nap)) check_group();
    };
    EXPECT_THAT(keep_checking, test::refuses<DeviceError>("rank 1 failed: it is stuck"));
  }

  Transport& worker() const { return *group_[1]; }

 private:
  std::vector<std::unique_ptr<Transport>> group_ = make_thread_group(2);
};

TEST_F(Stalls, ARankThatSleepsForEverIsNamed) {
  const StallWatchdog watch(worker(), {.asleep = kSoon, .busy = kNever});
  expect_report(kSoon);
}

TEST_F(Stalls, ARankThatSpinsForEverIsNamed) {
  StallWatchdog watch(worker(), {.asleep = kNever, .busy = kNever});
  watch.set_deadlines({.asleep = kSoon, .busy = kSoon});
  expect_report({});
}

TEST_F(Stalls, OneLongTaskGetsTheLongerDeadline) {
  const StallWatchdog watch(worker(), {.asleep = kSoon, .busy = kNever});
  const auto end = std::chrono::steady_clock::now() + 2 * kSoon;
  while (std::chrono::steady_clock::now() < end) ASSERT_NO_THROW(check_group());
}

TEST_F(Stalls, TasksAndReadsAreProgress) {
  for (const int threads : {1, 2}) {
    ThreadPool pool(threads);
    take_progress();
    pool.run(2, [](int, int) {});
    EXPECT_TRUE(take_progress());
  }
  Checkpoint checkpoint = random_checkpoint(test::tiny_config());
  const std::vector<float> norm = checkpoint.weights.head_input.norm.read_floats();
  note_progress_on_reads(checkpoint);
  EXPECT_FALSE(take_progress());
  EXPECT_EQ(checkpoint.weights.head_input.norm.read_floats(), norm);
  EXPECT_TRUE(take_progress());
}

TEST_F(Stalls, ARankThatWaitsKeepsNotingProgress) {
  const auto waiting = std::async(std::launch::async, [&] {
    EXPECT_THROW(worker().wait_until([] { return false; }), DeviceError);
  });
  for (int notes = 0; notes < 2; notes += take_progress() ? 1 : 0)
    std::this_thread::sleep_for(kSoon);
  worker().fail("the test is over");
}

}  // namespace
}  // namespace sluice
