#pragma once

#include <array>
#include <span>
#include <vector>

#include "cache/disk_tier.h"
#include "comm/messages.h"
#include "executor/model_runner.h"

namespace sluice {

// Runs steps on all ranks, from rank 0. One rank is the same with no workers.
class Executor : public CacheMemory {
 public:
  // `transport` is null for one rank. The other ranks must come to `run_steps`.
  Executor(Checkpoint checkpoint, const Plan& plan, Backend backend, Transport* transport = nullptr,
           const LoadProgress& progress = {});
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  ~Executor() override;

  // Takes a step for each group. With `async_scheduling`, a second may wait behind the first.
  void submit(std::span<const Step> steps);
  // The samples of each group for the oldest step, which last until the next call of any method.
  std::span<const Samples> collect();

  // Tokens routed to each expert since loading, on all ranks: [MoE layers, experts].
  std::vector<std::vector<int64_t>> expert_load();
  const Backend& backend() const { return runner_->backend(); }
  ExpertCacheStats expert_cache_stats() const;

  // An entry is each of the group's ranks' part of it, in their order.
  size_t entry_bytes(CacheKind kind) override;
  void read(int group, CacheKind kind, int32_t index, std::span<std::byte> to) override;
  void write(int group, CacheKind kind, int32_t index, std::span<const std::byte> from) override;

  // Throws DeviceError if a rank is known to be lost.
  void check_ranks() const;
  // After that, forgets the steps that were running. Without its weights, it must `load` again.
  void abandon_steps(bool keeps_weights);
  void load(Checkpoint checkpoint, const Plan& plan, Backend backend, const LoadProgress& progress);

 private:
  // For each rank of a group.
  const std::vector<size_t>& part_bytes(CacheKind kind);

  std::unique_ptr<ModelRunner> runner_;
  Transport* transport_;
  int tp_size_;
  int uncollected_steps_ = 0;
  std::vector<Message> messages_;                                   // by rank
  std::vector<Samples> samples_;                                    // by group
  std::vector<std::vector<int64_t>> counted_load_, reported_load_;  // at the latest `expert_load`
  std::array<std::vector<size_t>, 2> part_bytes_;                   // by kind
};

// A worker's side of the Executor, until rank 0 calls `stop_workers`.
void run_steps(Transport& transport, ModelRunner& runner);
void stop_workers(Transport& transport);

}  // namespace sluice
