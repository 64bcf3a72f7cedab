#include "executor/worker_processes.h"

#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>

#include "base/host.h"
#include "base/text.h"
#include "sluice/error.h"

namespace sluice {
namespace {

pid_t spawn_worker(std::string group, int rank, int ranks) {
  // Ctrl-C and a service manager's SIGTERM reach every rank, but rank 0 may want to drain.
  sigset_t for_rank_0;
  sigemptyset(&for_rank_0);
  sigaddset(&for_rank_0, SIGINT);
  sigaddset(&for_rank_0, SIGTERM);
  pthread_sigmask(SIG_SETMASK, &for_rank_0, nullptr);

  std::string program = beside_engine("sluice_worker");
  std::string rank_text = std::to_string(rank);
  std::string ranks_text = std::to_string(ranks);
  std::string front = std::to_string(getpid());
  const std::array<char*, 6> arguments = {program.data(),    group.data(), rank_text.data(),
                                          ranks_text.data(), front.data(), nullptr};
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

// It is not reaped, so that its number cannot pass to another process.
siginfo_t WorkerProcesses::Process::end() const {
  siginfo_t state = {};
  if (waitid(P_PID, id, &state, WEXITED | WNOHANG | WNOWAIT) != 0) state.si_pid = id;
  return state;
}

bool WorkerProcesses::Process::has_ended() const { return id == 0 || end().si_pid != 0; }

bool WorkerProcesses::was_killed(int rank) const {
  const Process& process = processes_[rank];
  for (int look = 0; look < 50 && !process.has_ended(); ++look)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  const siginfo_t state = process.end();
  return state.si_code == CLD_KILLED && state.si_status == SIGKILL;
}

void WorkerProcesses::start(int rank) {
  std::packaged_task<pid_t()> spawn([&] {
    const ScopedAffinity unpinned(cpus_);
    return spawn_worker(group_, rank, static_cast<int>(processes_.size()));
  });
  std::future<pid_t> spawned = spawn.get_future();
  Process& process = processes_[rank];
  process.parent =
      std::thread([task = std::move(spawn), stopped = process.stopped.get_future()]() mutable {
        task();
        stopped.wait();
      });
  process.id = spawned.get();
}

void WorkerProcesses::start_missing() {
  for (int rank = 1; rank < std::ssize(processes_); ++rank) {
    if (!processes_[rank].has_ended()) continue;
    stop(rank);
    start(rank);
  }
}

std::optional<int> WorkerProcesses::first_ended_rank() const {
  for (int rank = 1; rank < std::ssize(processes_); ++rank) {
    if (processes_[rank].has_ended()) return rank;
  }
  return std::nullopt;
}

// Workers hold nothing that must be saved.
void WorkerProcesses::stop(int rank) {
  Process& process = processes_[rank];
  if (process.id != 0) {
    kill(process.id, SIGKILL);
    while (waitpid(process.id, nullptr, 0) < 0 && errno == EINTR) continue;
  }
  process.stopped.set_value();
  if (process.parent.joinable()) process.parent.join();
  process = {};
}

void WorkerProcesses::stop_all() {
  for (const Process& process : processes_) {
    if (process.id != 0) kill(process.id, SIGKILL);  // so that they free their memory side by side
  }
  for (int rank = 1; rank < std::ssize(processes_); ++rank) stop(rank);
}

}  // namespace sluice
