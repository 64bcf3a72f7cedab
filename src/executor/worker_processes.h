#pragma once

#include <signal.h>
#include <sys/types.h>

#include <future>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/affinity.h"

namespace sluice {

// The processes of ranks 1 and up on this host. They end with this object or this process, however
// that ends.
class WorkerProcesses {
 public:
  // None runs yet. Each will join the shared-memory group of this name.
  WorkerProcesses(std::string group, int ranks) : group_(std::move(group)), processes_(ranks) {}
  WorkerProcesses(const WorkerProcesses&) = delete;
  WorkerProcesses& operator=(const WorkerProcesses&) = delete;
  ~WorkerProcesses() { stop_all(); }

  const std::string& group() const { return group_; }

  // Starts a process for each rank that has none, or whose process has ended.
  void start_missing();
  std::optional<int> first_ended_rank() const;
  // By SIGKILL. It waits a moment for a process that is still ending.
  bool was_killed(int rank) const;
  void stop(int rank);
  void stop_all();

 private:
  struct Process {
    bool has_ended() const;
    siginfo_t end() const;

    pid_t id = 0;
    std::promise<void> stopped;
    std::thread parent;  // Linux ties a child's life to a thread, not to a process
  };

  void start(int rank);

  std::string group_;
  std::vector<int> cpus_ = allowed_cpus();  // a later caller may be pinned to rank 0's
  std::vector<Process> processes_;          // by rank
};

}  // namespace sluice
