#include "executor/rank_group.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <random>
#include <thread>
#include <utility>

#include "backend/devices.h"
#include "base/progress.h"
#include "base/text.h"
#include "comm/mpi_transport.h"
#include "executor/launcher.h"
#include "executor/worker.h"
#include "plan/ranks.h"

namespace sluice {

PlanInputs plan_inputs(const Checkpoint& checkpoint, const EngineOptions& options) {
  if (!joins_mpirun(options)) return {find_target(options), options};
  const int ranks = mpi_world_size();
  if (checkpoint.spec.count(FeedForward::kMoe) == 0 && options.tp_size != ranks) {
    throw PlanError(concat("mpirun started ", ranks,
                           " ranks, but the model has no routed experts to spread over them; set "
                           "--tp-size ",
                           ranks, ", or for a separate engine in each, --ep-size 1"));
  }
  PlanInputs inputs = {find_target(options), options};
  inputs.options.ep_size = ranks;
  Device& device = inputs.device;
  device.sharing_ranks = mpi_ranks_on_this_host();
  // A GPU that mpirun has hidden from the other ranks cannot be reached either.
  if (device.sharing_ranks < ranks || device.visible < device.sharing_ranks)
    device.shares_memory = false;
  return inputs;
}

RankGroup::RankGroup(const Checkpoint& checkpoint, const EngineOptions& options)
    : inputs_(plan_inputs(checkpoint, options)), is_under_mpirun_(joins_mpirun(options)) {
  if (is_under_mpirun_) join_mpi(checkpoint);
  try {
    try_device(checkpoint);
  } catch (const Error& error) {
    if (transport_ != nullptr) transport_->fail(error.what());
    throw;
  }
}

void RankGroup::try_device(const Checkpoint& checkpoint) {
  Device& device = inputs_.device;
  ranks_ = plan_ranks(checkpoint.spec, device, inputs_.options).ranks;
  if (!device.has_rank_trial || ranks_ == 1) return;
  const Plan untried = make_estimate(checkpoint, device, inputs_.options);
  if (!untried.moe || !untried.moe->fused) return;
  untried_device_ = device;
  start_workers();
  greet_workers(device);
}

void RankGroup::start_workers() {
  if (transport_ != nullptr) return;
  workers_.emplace(concat("engine-", getpid(), '-', std::random_device()()), ranks_);
  workers_->start_missing();
  auto transport = join_shared_memory(workers_->group(), 0, ranks_, kRankDeadline);
  host_transport_ = transport.get();
  transport_ = std::move(transport);
}

void RankGroup::greet_workers(Device& device) {
  tell_workers(*transport_,
               Greeting{options().device, options().custom_kernels, untried_device_.has_value()});
  if (untried_device_) run_rank_trial(device, *transport_);
}

// Hosts may hold different numbers of ranks. All plan alike, for the least that any rank has.
void RankGroup::join_mpi(const Checkpoint& checkpoint) {
  transport_ = join_mpi_world();
  Device& device = inputs_.device;
  const int neighbours = std::exchange(device.sharing_ranks, 1);
  // mpirun may or may not have bound each rank to its own cores.
  device.host_cpus = std::clamp(host_cores() / neighbours, 1, device.host_cpus);
  if (device.profile.uses_host_memory) {
    device.available_bytes /= neighbours;
    device.total_bytes /= neighbours;
  }

  Message message;
  if (transport_->rank() > 0) {
    message.put(device.host_cpus);
    message.put(device.available_bytes);
    message.put(device.total_bytes);
    message.send(*transport_, 0);
    try {
      Worker(*transport_, checkpoint).serve();
    } catch (const std::exception& error) {
      // mpirun may kill rank 0 before it can report this.
      throw DeviceError(concat("rank ", transport_->rank(), " failed: ", error.what()));
    }
    transport_.reset();
    std::exit(EXIT_SUCCESS);
  }
  for (int rank = 1; rank < transport_->size(); ++rank) {
    message.receive(*transport_, rank);
    device.host_cpus = std::min(device.host_cpus, message.take_array<int>().front());
    for (int64_t* bytes : {&device.available_bytes, &device.total_bytes})
      *bytes = std::min(*bytes, message.take_array<int64_t>().front());
  }
}

RankGroup::~RankGroup() {
  if (transport_ == nullptr || workers_) return;
  if (!workers_are_ready_) {
    transport_->fail("it could not load the model");
    return;
  }
  try {
    stop_workers(*transport_);
  } catch (const std::exception& error) {
    transport_->fail(error.what());
  }
}

ScopedAffinity RankGroup::pin_to_own_node() const {
  return ScopedAffinity(numa_cpus_of_rank(0, is_under_mpirun_ ? 1 : ranks_));
}

std::unique_ptr<StallWatchdog> RankGroup::watch_self(StallDeadlines deadlines) const {
  return is_under_mpirun_ ? std::make_unique<StallWatchdog>(*transport_, deadlines) : nullptr;
}

std::unique_ptr<Executor> RankGroup::load(Checkpoint checkpoint, const EngineOptions& options,
                                          const Plan& plan, const LoadProgress& progress) {
  check_can_run(plan);
  const std::unique_ptr<StallWatchdog> watch = watch_self(kLoadDeadlines);
  if (watch) note_progress_on_reads(checkpoint);
  if (ranks_ > 1) {
    start_workers();
    if (!untried_device_) greet_workers(inputs_.device);
    config_ = {.origin = checkpoint.origin,
               .options = options,
               .host_cpus = device().host_cpus,
               .available_bytes = device().available_bytes,
               .total_bytes = device().total_bytes,
               .sharing_ranks = device().sharing_ranks,
               .numa_nodes = device().numa_nodes,
               .shares_memory = device().shares_memory,
               .model = fingerprint(checkpoint),
               .plan = plan_with_placements(plan)};
    tell_workers(*transport_, config_);
  }

  // A worker's failure need not wait for the end of rank 0's own loading.
  const LoadProgress checked_progress = [&](int64_t done, int64_t total) {
    if (transport_ != nullptr) transport_->check();
    if (progress) progress(done, total);
  };
  const ScopedAffinity pinned = pin_to_own_node();
  auto executor =
      std::make_unique<Executor>(std::move(checkpoint), plan, make_backend(plan, transport_.get()),
                                 transport_.get(), checked_progress);
  await_workers([] {});
  workers_are_ready_ = true;
  return executor;
}

void RankGroup::await_workers(FunctionRef<void()> poll) {
  Message ready;
  for (int rank = 1; rank < ranks_; ++rank) {
    while (transport_->peek(rank, Channel::kControl).empty()) {
      transport_->check();
      note_progress();
      poll();
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
    ready.receive(*transport_, rank);
  }
}

void RankGroup::require_replaceable(const std::string& cause) {
  if (transport_ != nullptr) transport_->fail(cause);  // stands only if no rank was lost before
  if (is_under_mpirun_)
    throw DeviceError(cause + "; mpirun cannot replace a rank, so start the job again");
  if (host_transport_ == nullptr || host_transport_->lost_rank() == 0) throw DeviceError(cause);
}

bool RankGroup::lost_rank_was_killed() {
  const std::optional<int> lost = host_transport_->lost_rank();
  return lost && workers_.value().was_killed(*lost);
}

void RankGroup::form_again(FunctionRef<void()> poll) {
  WorkerProcesses& workers = workers_.value();
  workers.start_missing();
  const auto deadline = Clock::now() + kRankDeadline;
  const auto check_workers = [&](const std::vector<int>& missing) {
    poll();
    if (const auto rank = workers.first_ended_rank())
      throw DeviceError(concat("rank ", *rank, " has died"));
    if (Clock::now() < deadline) return;
    for (const int rank : missing) workers.stop(rank);
    throw DeviceError(concat("rank ", join(missing), " has stopped responding"));
  };
  host_transport_->rejoin({workers.group(), ranks_, 2 * kRankDeadline, check_workers});
}

void RankGroup::replace_lost_ranks(Executor& executor, const Plan& plan, FunctionRef<void()> poll) {
  const bool keeps_weights = plan.device.profile.outlives_peers;
  if (!keeps_weights) {
    workers_.value().stop_all();
  } else if (const std::optional<int> lost = host_transport_->lost_rank()) {
    workers_.value().stop(*lost);
  }
  executor.abandon_steps(keeps_weights);
  form_again(poll);
  Device device = untried_device_.value_or(Device());
  greet_workers(device);
  tell_workers(*transport_, config_);
  if (!keeps_weights) {
    Checkpoint checkpoint = reopen_checkpoint(config_.origin);
    if (fingerprint(checkpoint) != config_.model)
      throw DeviceError("the model's files have changed since it was loaded");
    executor.load(std::move(checkpoint), plan, make_backend(plan, transport_.get()),
                  [&](int64_t, int64_t) {
                    transport_->check();
                    poll();
                  });
  }
  await_workers(poll);
}

}  // namespace sluice
