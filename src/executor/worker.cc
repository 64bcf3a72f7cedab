#include "executor/worker.h"

#include <signal.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <iostream>
#include <sstream>
#include <thread>

#include "backend/devices.h"
#include "base/affinity.h"
#include "base/text.h"
#include "comm/shared_memory.h"
#include "executor/executor.h"
#include "executor/handshake.h"

namespace sluice {
namespace {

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

// Rank 0 may need several attempts to form the group, and it ends a worker that never comes.
void keep_trying(FunctionRef<void()> join) {
  while (true) {
    try {
      return join();
    } catch (const DeviceError&) {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
  }
}

// Returns whether rank 0 stopped it. Otherwise it is the rank that failed.
bool serve_on_this_host(const Rendezvous& meeting, int rank) {
  std::unique_ptr<HostTransport> transport;
  keep_trying(
      [&] { transport = join_shared_memory(meeting.name, rank, meeting.size, meeting.timeout); });
  Worker worker(*transport, std::nullopt);
  while (true) {
    try {
      worker.serve();
      return true;
    } catch (const std::exception&) {
      if (transport->lost_rank() == rank) return false;  // rank 0 reports the cause
    }
    keep_trying([&] { transport->rejoin(meeting); });
  }
}

}  // namespace

void Worker::get_ready() {
  const auto greeting = hear_from_rank_0<Greeting>(transport_);
  if (runner_) {
    hear_from_rank_0<WorkerConfig>(transport_);
    return runner_->backend().experts->abandon_exchange();
  }
  Device device = find_device(greeting.device, transport_.rank(), greeting.custom_kernels);
  if (greeting.has_rank_trial) run_rank_trial(device, transport_);

  const auto config = hear_from_rank_0<WorkerConfig>(transport_);
  Checkpoint checkpoint = checkpoint_ ? std::move(*checkpoint_) : reopen_checkpoint(config.origin);
  checkpoint_.reset();
  note_progress_on_reads(checkpoint);
  if (fingerprint(checkpoint) != config.model) throw DeviceError("its model is not rank 0's");

  device.host_cpus = config.host_cpus;
  device.available_bytes = config.available_bytes;
  device.total_bytes = config.total_bytes;
  device.sharing_ranks = config.sharing_ranks;
  device.numa_nodes = config.numa_nodes;
  device.shares_memory = config.shares_memory;
  const Plan plan = make_plan(checkpoint, device, config.options);
  require_same_plan(plan_with_placements(plan), config.plan);
  step_deadlines_ = step_deadlines(device);
  runner_.emplace(std::move(checkpoint), plan, make_backend(plan, &transport_),
                  [&](int64_t, int64_t) { transport_.check(); });
}

void Worker::serve() {
  try {
    StallWatchdog watch(transport_, kLoadDeadlines);
    get_ready();
    Message().send(transport_, 0);
    watch.set_deadlines(step_deadlines_);
    run_steps(transport_, runner_.value());
    watch.set_deadlines(kLoadDeadlines);
    runner_.reset();
  } catch (const std::exception& error) {
    transport_.fail(error.what());
    throw;
  }
}

int run_worker(const std::vector<std::string>& arguments) {
  if (arguments.size() != 4) {
    std::cerr << "sluice starts this program itself, for --ep-size and --tp-size\n";
    return 2;
  }
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (arguments[3] != std::to_string(getppid())) return 1;  // rank 0 has gone already
  try {
    const int rank = std::stoi(arguments[1]);
    const int ranks = std::stoi(arguments[2]);
    const ScopedAffinity pinned(numa_cpus_of_rank(rank, ranks));
    return serve_on_this_host({arguments[0], ranks, std::chrono::hours(1)}, rank) ? 0 : 1;
  } catch (const std::exception&) {
    return 1;
  }
}

}  // namespace sluice
