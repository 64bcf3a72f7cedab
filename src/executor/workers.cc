#include "executor/workers.h"

#include <signal.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <iostream>

#include "base/affinity.h"
#include "base/host.h"
#include "base/text.h"
#include "comm/shared_memory.h"
#include "executor/rank_group.h"

namespace sluice {
namespace {

pid_t spawn_worker(std::string group, int rank, int ranks) {
  std::string program = beside_engine("sluice_worker");
  std::string rank_text = std::to_string(rank);
  std::string ranks_text = std::to_string(ranks);
  const std::array<char*, 5> arguments = {program.data(), group.data(), rank_text.data(),
                                          ranks_text.data(), nullptr};
  pid_t process = 0;
  const int error =
      posix_spawn(&process, program.c_str(), nullptr, nullptr, arguments.data(), environ);
  if (error != 0) {
    throw DeviceError(
        concat("cannot start ", program, ": ", std::generic_category().message(error)));
  }
  return process;
}

}  // namespace

WorkerProcesses::WorkerProcesses(const std::string& group, int ranks) {
  std::packaged_task<void()> spawn_all([&] {
    // Ctrl-C and a service manager's SIGTERM reach every rank, but rank 0 may want to drain.
    sigset_t for_rank_0;
    sigemptyset(&for_rank_0);
    sigaddset(&for_rank_0, SIGINT);
    sigaddset(&for_rank_0, SIGTERM);
    pthread_sigmask(SIG_SETMASK, &for_rank_0, nullptr);
    for (int rank = 1; rank < ranks; ++rank) processes_.push_back(spawn_worker(group, rank, ranks));
  });
  std::future<void> spawned = spawn_all.get_future();
  parent_ = std::thread([task = std::move(spawn_all), stopped = stopped_.get_future()]() mutable {
    task();
    stopped.wait();
  });
  try {
    spawned.get();
  } catch (...) {
    stop();
    throw;
  }
}

// Workers hold nothing that must be saved.
void WorkerProcesses::stop() {
  for (const pid_t process : processes_) kill(process, SIGKILL);
  for (const pid_t process : processes_) {
    while (waitpid(process, nullptr, 0) < 0 && errno == EINTR) continue;
  }
  stopped_.set_value();
  parent_.join();
}

int run_worker(const std::vector<std::string>& arguments) {
  if (arguments.size() != 3) {
    std::cerr << "sluice starts this program itself, for --ep-size\n";
    return 2;
  }
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    const int rank = std::stoi(arguments[1]);
    const int ranks = std::stoi(arguments[2]);
    const ScopedAffinity pinned(numa_cpus_of_rank(rank, ranks));
    serve_rank(*join_shared_memory(arguments[0], rank, ranks, kRankDeadline), std::nullopt);
    return 0;
  } catch (const std::exception&) {
    return 1;  // rank 0 reports the cause
  }
}

}  // namespace sluice
