#pragma once

#include <sys/types.h>

#include <future>
#include <string>
#include <thread>
#include <vector>

namespace sluice {

// The processes of ranks 1 and up on this host. They end with this object or this process, however
// that ends.
class WorkerProcesses {
 public:
  // Each joins the shared-memory group of this name.
  WorkerProcesses(const std::string& group, int ranks);
  WorkerProcesses(const WorkerProcesses&) = delete;
  WorkerProcesses& operator=(const WorkerProcesses&) = delete;
  ~WorkerProcesses() { stop(); }

 private:
  void stop();

  std::vector<pid_t> processes_;
  std::promise<void> stopped_;
  std::thread parent_;  // Linux ties a child's life to a thread, not to a process
};

// The main function of such a process.
int run_worker(const std::vector<std::string>& arguments);

}  // namespace sluice
