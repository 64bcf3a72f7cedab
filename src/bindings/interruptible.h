#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <future>
#include <thread>
#include <type_traits>
#include <utility>

namespace sluice::bindings {

// Runs Python's signal handlers and throws what they raise. Needs the GIL.
inline void check_signals() {
  if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
}

// Waits for a job that cannot be cancelled, without the GIL and with an ear for Ctrl-C. After an
// interrupt the job runs on unobserved, so it must own all that it uses and leave Python alone.
template <typename Job>
std::invoke_result_t<Job> run_interruptibly(Job job) {
  // The job is destroyed before the result is published, so the caller outlives its captures.
  std::packaged_task<std::invoke_result_t<Job>()> task(
      [job = std::move(job)]() mutable { return Job(std::move(job))(); });
  auto result = task.get_future();
  std::thread(std::move(task)).detach();

  const auto finishes_soon = [&result] {
    const nanobind::gil_scoped_release unlocked;
    return result.wait_for(std::chrono::milliseconds(50)) == std::future_status::ready;
  };
  while (!finishes_soon()) check_signals();
  return result.get();
}

}  // namespace sluice::bindings
