#pragma once

#include <memory>
#include <optional>

#include "base/affinity.h"
#include "comm/shared_memory.h"
#include "executor/executor.h"
#include "executor/handshake.h"
#include "executor/stall_watchdog.h"
#include "executor/worker_processes.h"

namespace sluice {

struct PlanInputs {
  Device device;
  EngineOptions options;
};

// What to plan with, as far as this process knows without asking other ranks. Throws PlanError
// under a launcher whose processes cannot be one engine.
PlanInputs plan_inputs(const Checkpoint& checkpoint, const EngineOptions& options);

// The ranks of one engine, as rank 0 sees them: itself alone, the workers that it starts, or
// the processes of an mpirun.
class RankGroup {
 public:
  // Under mpirun, any rank but the first serves rank 0 here, and then ends its process.
  RankGroup(const Checkpoint& checkpoint, const EngineOptions& options);
  RankGroup(const RankGroup&) = delete;
  RankGroup& operator=(const RankGroup&) = delete;
  ~RankGroup();

  // What to plan with.
  const EngineOptions& options() const { return inputs_.options; }
  const Device& device() const { return inputs_.device; }

  // Loads the model on every rank, by the plan that `options` give. The executor must not outlive
  // the group. Throws DeviceError if the ranks differ in their model or plan.
  std::unique_ptr<Executor> load(Checkpoint checkpoint, const EngineOptions& options,
                                 const Plan& plan, const LoadProgress& progress);

  // Call when the executor has thrown. Throws DeviceError unless a new worker would mend that.
  void require_replaceable(const std::string& cause);
  // After that: whether SIGKILL ended it, rather than a crash, an error or a deadline.
  bool lost_rank_was_killed();
  // One attempt to make the executor whole again, with empty caches. It throws DeviceError if a
  // rank is lost meanwhile. `poll` is called many times a second, and may throw to give up.
  void replace_lost_ranks(Executor& executor, const Plan& plan, FunctionRef<void()> poll);

  // For the calling thread and those that it starts, while the result lives.
  ScopedAffinity pin_to_own_node() const;
  // A stuck rank 0 cannot report itself, but under mpirun the others can end the job. Elsewhere
  // this is null. It must not outlive the group.
  std::unique_ptr<StallWatchdog> watch_self(StallDeadlines deadlines) const;

 private:
  void join_mpi(const Checkpoint& checkpoint);
  void try_device(const Checkpoint& checkpoint);
  // Unless mpirun or an earlier call has.
  void start_workers();
  // If the ranks have a trial, `device` gets its verdict.
  void greet_workers(Device& device);
  void await_workers(FunctionRef<void()> poll);
  void form_again(FunctionRef<void()> poll);

  PlanInputs inputs_;
  bool is_under_mpirun_;
  int ranks_ = 1;
  std::optional<Device> untried_device_;  // set if the ranks have a trial
  WorkerConfig config_;
  std::unique_ptr<Transport> transport_;
  HostTransport* host_transport_ = nullptr;  // the same, if this process starts the workers
  std::optional<WorkerProcesses> workers_;
  bool workers_are_ready_ = false;
};

}  // namespace sluice
