#pragma once

#include <optional>
#include <string>
#include <vector>

#include "executor/model_runner.h"
#include "executor/stall_watchdog.h"

namespace sluice {

// Any rank but the first.
class Worker {
 public:
  // With no checkpoint of its own, it opens rank 0's.
  Worker(Transport& transport, std::optional<Checkpoint> checkpoint)
      : transport_(transport), checkpoint_(std::move(checkpoint)) {}

  // Loads its share unless it has it already, and runs steps until rank 0 stops it. If it throws,
  // it has failed the group, and may be called again once that has formed anew.
  void serve();

 private:
  void get_ready();

  Transport& transport_;
  std::optional<Checkpoint> checkpoint_;
  std::optional<ModelRunner> runner_;
  StallDeadlines step_deadlines_ = {};
};

// The main function of a process that `WorkerProcesses` starts.
int run_worker(const std::vector<std::string>& arguments);

}  // namespace sluice
