#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "base/function_ref.h"

namespace sluice {

// Persistent workers that spin briefly between jobs and then sleep. One caller at a time.
class ThreadPool {
 public:
  using Task = FunctionRef<void(int task, int thread)>;

  // The caller of `run` counts as thread 0.
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int size() const { return static_cast<int>(workers_.size()) + 1; }

  // Hands tasks 0 to count - 1, in order, to whichever thread is free, and returns when all are
  // done. If tasks throw, rethrows the exception of the first of them.
  void run(int count, Task task);

 private:
  void serve(int thread);
  void run_unclaimed(int thread);
  void stop();

  // The job. Written only while no task is outstanding; read only after claiming one.
  const Task* task_ = nullptr;
  int count_ = 0;

  alignas(64) std::atomic<int> unclaimed_ = 0;
  alignas(64) std::atomic<int> unfinished_ = 0;
  alignas(64) std::atomic<uint32_t> job_number_ = 0;
  std::atomic<bool> stopping_ = false;

  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  int failed_task_ = 0;

  std::vector<std::thread> workers_;
};

}  // namespace sluice
