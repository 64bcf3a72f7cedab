#pragma once

#include <span>
#include <vector>

#include "comm/messages.h"
#include "executor/model_runner.h"

namespace sluice {

// Runs steps on all ranks, from rank 0. One rank is the same with no workers.
class Executor {
 public:
  // `transport` is null for one rank. The other ranks must come to `run_steps`.
  Executor(Checkpoint checkpoint, const Plan& plan, Backend backend, Transport* transport = nullptr,
           const LoadProgress& progress = {});
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  ~Executor();

  // Takes a step for each group. With `async_scheduling`, a second may wait behind the first.
  void submit(std::span<const Step> steps);
  // The samples of each group for the oldest step, which last until the next call of any method.
  std::span<const Samples> collect();

  // Tokens routed to each expert since loading, on all ranks: [MoE layers, experts].
  std::vector<std::vector<int64_t>> expert_load();
  const Backend& backend() const { return runner_->backend(); }

  // Throws DeviceError if a rank is known to be lost.
  void check_ranks() const;
  // After that, forgets the steps that were running. Without its weights, it must `load` again.
  void abandon_steps(bool keeps_weights);
  void load(Checkpoint checkpoint, const Plan& plan, Backend backend, const LoadProgress& progress);

 private:
  std::unique_ptr<ModelRunner> runner_;
  Transport* transport_;
  int tp_size_;
  int uncollected_steps_ = 0;
  std::vector<Message> messages_;                                   // by rank
  std::vector<Samples> samples_;                                    // by group
  std::vector<std::vector<int64_t>> counted_load_, reported_load_;  // at the latest `expert_load`
};

// A worker's side of the Executor, until rank 0 calls `stop_workers`.
void run_steps(Transport& transport, ModelRunner& runner);
void stop_workers(Transport& transport);

}  // namespace sluice
