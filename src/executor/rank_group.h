#pragma once

#include <memory>
#include <optional>

#include "base/affinity.h"
#include "executor/executor.h"
#include "executor/stall_watchdog.h"
#include "executor/workers.h"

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

  // For the calling thread and those that it starts, while the result lives.
  ScopedAffinity pin_to_own_node() const;
  // A stuck rank 0 cannot report itself, but under mpirun the others can end the job. Elsewhere
  // this is null. It must not outlive the group.
  std::unique_ptr<StallWatchdog> watch_self(StallDeadlines deadlines) const;

 private:
  void join_mpi(const Checkpoint& checkpoint);
  void try_device(const Checkpoint& checkpoint);
  // Starts them first, unless mpirun has. A second call does nothing.
  void greet_workers(int ranks, bool has_rank_trial);

  PlanInputs inputs_;
  bool is_under_mpirun_;
  std::unique_ptr<Transport> transport_;
  std::optional<WorkerProcesses> workers_;
  bool has_greeted_ = false;
  bool workers_are_ready_ = false;
};

// A worker's whole life. With no checkpoint of its own, it opens rank 0's.
void serve_rank(Transport& transport, std::optional<Checkpoint> checkpoint);

}  // namespace sluice
