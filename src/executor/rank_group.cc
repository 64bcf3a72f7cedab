#include "executor/rank_group.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <random>
#include <sstream>
#include <utility>

#include "backend/devices.h"
#include "base/numbers.h"
#include "base/text.h"
#include "comm/mpi_transport.h"
#include "comm/shared_memory.h"
#include "executor/launcher.h"

namespace sluice {
namespace {

// Covers every tensor's name, shape and dtype, and the values of some first rows, so that two
// fine-tunes of one model differ too.
uint64_t fingerprint(const Checkpoint& checkpoint) {
  constexpr int kExpertsPerSample = 97;
  uint64_t hash = 0;
  int expert_matrices = 0;
  const auto mix_in = [&](const std::string& bytes) {
    for (const unsigned char byte : bytes) hash = mix_bits(hash + byte);
  };
  checkpoint.weights.for_each([&](const Weight& weight) {
    mix_in(concat(weight.name, weight.rows, 'x', weight.cols, dtype_name(weight.stored)));
    if (weight.role == Role::kExperts && expert_matrices++ % kExpertsPerSample != 0) return;
    std::string row(row_bytes(weight.stored, weight.cols), 0);
    std::vector<float> scales(weight.stored_scaling.per_row(weight.cols));
    weight.source->read(0, 1, row.data(), scales.data());
    mix_in(row);
  });
  return hash;
}

std::string plan_with_placements(const Plan& plan) {
  std::ostringstream text;
  text << plan.json() << '\n';
  for (const Placement& placement : plan.moe.value().placements) {
    for (const std::vector<int>& experts : placement.experts_of_rank)
      text << "experts " << join(experts) << '\n';
  }
  return text.str();
}

// What a worker is told before there is a plan.
struct Greeting {
  template <typename Visit>
  void for_each_field(Visit visit) {
    visit(device);
    visit(custom_kernels);
    visit(has_rank_trial);
  }

  std::string device;
  bool custom_kernels = true;
  bool has_rank_trial = false;
};

// All that a worker needs to make rank 0's plan again, and to check that it has.
struct WorkerConfig {
  template <typename Visit>
  void for_each_field(Visit visit) {
    const auto visit_all = [&](auto&... fields) { (visit(fields), ...); };
    visit_all(origin.path, origin.random_config, origin.hf_overrides,
              options.gpu_memory_utilization, options.device, options.threads, options.quantize,
              options.cache_memory, options.max_model_len, options.max_num_seqs,
              options.max_num_batched_tokens, options.enable_prefix_caching,
              options.inter_token_latency_ms, options.num_speculative_tokens, options.ep_size,
              options.moe, options.dispatch_mode, options.dispatch_dtype, options.expert_placement,
              options.enforce_eager, options.overlap_launches, options.async_scheduling, host_cpus,
              available_bytes, total_bytes, sharing_ranks, shares_memory, model, plan);
  }

  CheckpointOrigin origin;
  EngineOptions options;
  int host_cpus = 0;
  int64_t available_bytes = 0;
  int64_t total_bytes = 0;
  int sharing_ranks = 0;
  bool shares_memory = true;
  uint64_t model = 0;
  std::string plan;
};

void require_same_plan(const std::string& own, const std::string& expected) {
  std::istringstream own_lines(own);
  std::istringstream expected_lines(expected);
  for (std::string line, other;
       std::getline(own_lines, line) && std::getline(expected_lines, other);) {
    if (line == other) continue;
    const auto trimmed = [](const std::string& text) {
      return text.substr(text.find_first_not_of(' '), 200);
    };
    throw DeviceError(
        concat("its plan has ", trimmed(line), " where rank 0's has ", trimmed(other)));
  }
}

void load_and_run(Transport& transport, std::optional<Checkpoint> checkpoint) {
  StallWatchdog watch(transport, kLoadDeadlines);
  Message message;
  message.receive(transport, 0);
  Greeting greeting;
  greeting.for_each_field([&](auto& field) { message.take(field); });
  Device device = find_device(greeting.device, transport.rank(), greeting.custom_kernels);
  if (greeting.has_rank_trial) run_rank_trial(device, transport);

  message.receive(transport, 0);
  WorkerConfig config;
  config.for_each_field([&](auto& field) { message.take(field); });
  if (!checkpoint) checkpoint = reopen_checkpoint(config.origin);
  note_progress_on_reads(*checkpoint);
  if (fingerprint(*checkpoint) != config.model) throw DeviceError("its model is not rank 0's");

  device.host_cpus = config.host_cpus;
  device.available_bytes = config.available_bytes;
  device.total_bytes = config.total_bytes;
  device.sharing_ranks = config.sharing_ranks;
  device.shares_memory = config.shares_memory;
  const Plan plan = make_plan(*checkpoint, device, config.options);
  require_same_plan(plan_with_placements(plan), config.plan);

  ModelRunner runner(std::move(*checkpoint), plan, make_backend(plan, &transport));
  message.clear();
  message.send(transport, 0);
  watch.set_deadlines(step_deadlines(device));
  run_steps(transport, runner);
  watch.set_deadlines(kLoadDeadlines);  // for unloading
}

}  // namespace

void serve_rank(Transport& transport, std::optional<Checkpoint> checkpoint) {
  try {
    load_and_run(transport, std::move(checkpoint));
  } catch (const std::exception& error) {
    transport.fail(error.what());
    throw;
  }
}

PlanInputs plan_inputs(const Checkpoint& checkpoint, const EngineOptions& options) {
  if (!joins_mpirun(options))
    return {find_device(options.device, 0, options.custom_kernels), options};
  const int ranks = mpi_world_size();
  if (checkpoint.spec.count(FeedForward::kMoe) == 0) {
    throw PlanError(concat("mpirun started ", ranks,
                           " ranks, but the model has no routed experts to spread over them; for a "
                           "separate engine in each, set --ep-size 1"));
  }
  PlanInputs inputs = {find_device(options.device, 0, options.custom_kernels), options};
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
  const int ranks = inputs_.options.ep_size.value_or(1);
  if (!device.has_rank_trial || ranks == 1) return;
  const Plan untried = make_estimate(checkpoint, device, inputs_.options);
  if (!untried.moe.value().fused) return;
  greet_workers(ranks, /*has_rank_trial=*/true);
  run_rank_trial(device, *transport_);
}

void RankGroup::greet_workers(int ranks, bool has_rank_trial) {
  if (ranks == 1 || std::exchange(has_greeted_, true)) return;
  if (transport_ == nullptr) {
    const std::string name = concat("engine-", getpid(), '-', std::random_device()());
    workers_.emplace(name, ranks);
    transport_ = join_shared_memory(name, 0, ranks, kRankDeadline);
  }
  Message message;
  Greeting{options().device, options().custom_kernels, has_rank_trial}.for_each_field(
      [&](const auto& field) { message.put(field); });
  for (int rank = 1; rank < ranks; ++rank) message.send(*transport_, rank);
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
      serve_rank(*transport_, checkpoint);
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
  const int ranks = is_under_mpirun_ ? 1 : options().ep_size.value_or(1);
  return ScopedAffinity(numa_cpus_of_rank(0, ranks));
}

std::unique_ptr<StallWatchdog> RankGroup::watch_self(StallDeadlines deadlines) const {
  return is_under_mpirun_ ? std::make_unique<StallWatchdog>(*transport_, deadlines) : nullptr;
}

std::unique_ptr<Executor> RankGroup::load(Checkpoint checkpoint, const EngineOptions& options,
                                          const Plan& plan, const LoadProgress& progress) {
  check_can_run(plan);
  const std::unique_ptr<StallWatchdog> watch = watch_self(kLoadDeadlines);
  if (watch) note_progress_on_reads(checkpoint);
  greet_workers(plan.ranks, /*has_rank_trial=*/false);
  Message message;
  if (plan.ranks > 1) {
    WorkerConfig config = {.origin = checkpoint.origin,
                           .options = options,
                           .host_cpus = device().host_cpus,
                           .available_bytes = device().available_bytes,
                           .total_bytes = device().total_bytes,
                           .sharing_ranks = device().sharing_ranks,
                           .shares_memory = device().shares_memory,
                           .model = fingerprint(checkpoint),
                           .plan = plan_with_placements(plan)};
    config.for_each_field([&](const auto& field) { message.put(field); });
    for (int rank = 1; rank < plan.ranks; ++rank) message.send(*transport_, rank);
  }

  // A worker's failure need not wait for the end of rank 0's own loading.
  const LoadProgress checked_progress = [&](int64_t done, int64_t total) {
    if (transport_ != nullptr) transport_->wait_until([] { return true; });
    if (progress) progress(done, total);
  };
  const ScopedAffinity pinned = pin_to_own_node();
  auto executor =
      std::make_unique<Executor>(std::move(checkpoint), plan, make_backend(plan, transport_.get()),
                                 transport_.get(), checked_progress);
  for (int rank = 1; rank < plan.ranks; ++rank) message.receive(*transport_, rank);
  workers_are_ready_ = true;
  return executor;
}

}  // namespace sluice
