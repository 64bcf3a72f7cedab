#include "base/thread_pool.h"

#include <chrono>
#include <system_error>
#include <utility>

#include "base/text.h"
#include "sluice/error.h"

namespace sluice {
namespace {

// Longer than the gaps inside a step and between steps, since waking from sleep is slow.
constexpr auto kSpinTime = std::chrono::milliseconds(1);
constexpr int kSpinsPerYield = 128;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Yields as it spins, because the thread that it waits for may need this very CPU.
template <typename T>
void wait_for_change(const std::atomic<T>& value, T old) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < kSpinsPerYield; ++spin) {
      if (value.load() != old) return;
      relax();
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  value.wait(old);
}

}  // namespace

ThreadPool::ThreadPool(int threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (const std::system_error& error) {
    stop();
    throw DeviceError(concat("cannot start ", threads, " threads: ", error.what()));
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++job_number_;
  job_number_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(int count, Task task) {
  if (count <= 1 || workers_.empty()) {
    for (int index = 0; index < count; ++index) task(index, 0);
    return;
  }
  task_ = &task;
  count_ = count;
  unfinished_ = count;
  unclaimed_ = count;
  ++job_number_;
  job_number_.notify_all();

  run_unclaimed(0);
  for (int left = unfinished_; left != 0; left = unfinished_) wait_for_change(unfinished_, left);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::serve(int thread) {
  while (true) {
    const uint32_t job = job_number_;
    if (stopping_) return;
    run_unclaimed(thread);
    wait_for_change(job_number_, job);
  }
}

void ThreadPool::run_unclaimed(int thread) {
  for (int left = unclaimed_; left > 0; left = unclaimed_) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    const int index = count_ - left;
    try {
      (*task_)(index, thread);
    } catch (...) {
      const std::lock_guard lock(failure_mutex_);
      if (!failure_ || index < failed_task_) {
        failure_ = std::current_exception();
        failed_task_ = index;
      }
    }
    if (--unfinished_ == 0) unfinished_.notify_one();
  }
}

}  // namespace sluice
