#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "base/affinity.h"
#include "base/function_ref.h"

namespace sluice {

// What some jobs' tasks took one after another, and what they would take side by side.
struct JobTimes {
  int64_t barriers = 0;
  double seconds = 0;  // with the work of timing them
  double task_seconds = 0;
  double parallel_seconds = 0;
};

// Persistent workers that spin briefly between jobs and then sleep. One caller at a time.
class ThreadPool {
 public:
  using Task = FunctionRef<void(int task, int thread)>;

  // The caller of `run` counts as thread 0. The others are spread over the nodes and stay on them,
  // provided that there are two threads for each.
  explicit ThreadPool(int threads, NumaNodes nodes = {});
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int size() const { return static_cast<int>(workers_.size()) + 1; }
  int nodes() const { return static_cast<int>(queues_.size()); }
  // Where a thread other than 0 runs.
  int node_of(int thread) const { return thread * nodes() / threads_; }

  // Hands tasks 0 to count - 1, in order, to whichever thread is free, and returns when all are
  // done. If tasks throw, rethrows the exception of the first of them.
  // Each node has an equal run of the tasks, and helps the others only when that is done.
  void run(int count, Task task) { run(count, task, /*helps=*/true); }
  // With no such help, for tasks whose first touch places memory.
  void run_on_own_nodes(int count, Task task) { run(count, task, /*helps=*/false); }

  // While it is set, the caller runs every task itself and adds their times. That shows how a
  // machine with a core for each thread would fare.
  void simulate(JobTimes* times) { simulated_ = times; }

 private:
  struct alignas(64) Queue {
    std::atomic<int> unclaimed = 0;
    int end = 0;  // part of the job
  };

  void run(int count, Task task, bool helps);
  void run_simulated(int count, Task task) const;
  int node_of_caller() const;
  void serve(int thread);
  void run_unclaimed(int thread, int node);
  void drain(Queue& queue, int thread, bool is_own);
  void stop();

  int threads_;
  JobTimes* simulated_ = nullptr;
  NumaNodes node_cpus_;  // empty if there is only one
  std::vector<Queue> queues_;

  // The job. Written only while no task is outstanding; read only after claiming one.
  const Task* task_ = nullptr;
  std::atomic<bool> helps_ = true;

  alignas(64) std::atomic<int> unfinished_ = 0;
  alignas(64) std::atomic<uint32_t> job_number_ = 0;
  std::atomic<bool> stopping_ = false;

  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  int failed_task_ = 0;

  std::vector<std::thread> workers_;
};

}  // namespace sluice
