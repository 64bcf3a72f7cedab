#include "base/thread_pool.h"

#include <latch>
#include <stdexcept>

#include "support/matchers.h"

namespace sluice {
namespace {

TEST(ThreadPool, RunsEachTaskOnceInJobAfterJob) {
  for (const int threads : {1, 2, 5}) {
    ThreadPool pool(threads);
    for (int job = 0; job < 2000; ++job) {
      std::vector<int> runs(job % 23);
      pool.run(static_cast<int>(runs.size()), [&](int task, int) { ++runs[task]; });
      ASSERT_EQ(runs, std::vector<int>(runs.size(), 1)) << threads << " threads, job " << job;
    }
  }
}

TEST(ThreadPool, WakesEveryThreadAndGivesEachItsOwnNumber) {
  constexpr int kThreads = 4;
  ThreadPool pool(kThreads);
  std::this_thread::sleep_for(std::chrono::milliseconds(20));  // lets the workers fall asleep
  std::latch all_inside(kThreads);
  std::vector<int> numbers(kThreads);
  pool.run(kThreads, [&](int task, int thread) {
    numbers[task] = thread;
    all_inside.arrive_and_wait();
  });
  EXPECT_THAT(numbers, testing::UnorderedElementsAre(0, 1, 2, 3));
}

TEST(ThreadPool, RethrowsTheFirstFailureAndGoesOn) {
  ThreadPool pool(3);
  const auto fail_from_seven = [](int task, int) {
    if (task >= 7) throw std::runtime_error(std::to_string(task));
  };
  EXPECT_THAT([&] { pool.run(50, fail_from_seven); }, test::refuses<std::runtime_error>("^7$"));
  std::atomic<int> runs = 0;
  pool.run(9, [&](int, int) { ++runs; });
  EXPECT_EQ(runs, 9);
}

}  // namespace
}  // namespace sluice
