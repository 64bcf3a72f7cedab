#include "base/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <system_error>
#include <utility>

#include "base/clock.h"
#include "base/progress.h"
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

ThreadPool::ThreadPool(int threads, NumaNodes nodes)
    : threads_(threads),
      node_cpus_(nodes.size() > 1 && threads >= 2 * std::ssize(nodes) ? std::move(nodes)
                                                                      : NumaNodes()),
      queues_(std::max<size_t>(node_cpus_.size(), 1)) {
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

void ThreadPool::run(int count, Task task, bool helps) {
  if (count <= 1 || workers_.empty()) {
    for (int index = 0; index < count; ++index) {
      task(index, 0);
      note_progress();
    }
    return;
  }
  if (simulated_ != nullptr) return run_simulated(count, task);
  task_ = &task;
  helps_ = helps;
  unfinished_ = count;
  for (int node = 0, first = 0; node < nodes(); first = queues_[node++].end) {
    queues_[node].end = static_cast<int>(int64_t{count} * (node + 1) / nodes());
    queues_[node].unclaimed = queues_[node].end - first;
  }
  ++job_number_;
  job_number_.notify_all();

  run_unclaimed(0, node_of_caller());
  for (int left = unfinished_; left != 0; left = unfinished_) wait_for_change(unfinished_, left);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::run_simulated(int count, Task task) const {
  const Clock::time_point job_start = Clock::now();
  std::vector<double> busy(size());
  for (int index = 0; index < count; ++index) {
    const Clock::time_point start = Clock::now();
    task(index, 0);
    const double seconds = seconds_since(start);
    simulated_->task_seconds += seconds;
    *std::ranges::min_element(busy) += seconds;
  }
  simulated_->parallel_seconds += std::ranges::max(busy);
  ++simulated_->barriers;
  simulated_->seconds += seconds_since(job_start);
}

// The caller is not ours to pin. The kernel moves it to the core that the workers leave free.
int ThreadPool::node_of_caller() const {
  if (nodes() == 1) return 0;
  const int cpu = sched_getcpu();
  const auto found = std::ranges::find_if(
      node_cpus_, [&](const auto& cpus) { return std::ranges::binary_search(cpus, cpu); });
  return static_cast<int>(found - node_cpus_.begin()) % nodes();
}

void ThreadPool::serve(int thread) {
  const int node = node_of(thread);
  const ScopedAffinity pinned(nodes() > 1 ? node_cpus_[node] : std::vector<int>());
  while (true) {
    const uint32_t job = job_number_;
    if (stopping_) return;
    run_unclaimed(thread, node);
    wait_for_change(job_number_, job);
  }
}

void ThreadPool::run_unclaimed(int thread, int node) {
  drain(queues_[node], thread, /*is_own=*/true);
  for (int other = 1; other < nodes(); ++other)
    drain(queues_[(node + other) % nodes()], thread, /*is_own=*/false);
}

void ThreadPool::drain(Queue& queue, int thread, bool is_own) {
  while (queue.unclaimed > 0 && (is_own || helps_)) {
    const int left = queue.unclaimed--;
    if (left <= 0) return;
    const int index = queue.end - left;
    try {
      (*task_)(index, thread);
    } catch (...) {
      const std::lock_guard lock(failure_mutex_);
      if (!failure_ || index < failed_task_) {
        failure_ = std::current_exception();
        failed_task_ = index;
      }
    }
    note_progress();
    if (--unfinished_ == 0) unfinished_.notify_one();
  }
}

}  // namespace sluice
