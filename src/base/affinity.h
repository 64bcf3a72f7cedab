#pragma once

#include <filesystem>
#include <vector>

namespace sluice {

using NumaNodes = std::vector<std::vector<int>>;

// Those that the calling thread may run on.
std::vector<int> allowed_cpus();

// In these functions, `root` stands for "/".

// The CPUs of each node that the calling thread may run on, if there are any.
NumaNodes numa_nodes(const std::filesystem::path& root = "/");

// Physical cores: those with a CPU that the calling thread may run on, and all of the host's.
int allowed_cores(const std::filesystem::path& root = "/");
int host_cores(const std::filesystem::path& root = "/");

// The allowed CPUs of a rank's share of the NUMA nodes. Empty if there is nothing to share out.
std::vector<int> numa_cpus_of_rank(int rank, int ranks, const std::filesystem::path& root = "/");

// Keeps the calling thread, the threads that it starts and so the memory that they first touch on
// these CPUs, unless there are none. Only the calling thread is let go again.
class ScopedAffinity {
 public:
  explicit ScopedAffinity(const std::vector<int>& cpus);
  ScopedAffinity(const ScopedAffinity&) = delete;
  ScopedAffinity& operator=(const ScopedAffinity&) = delete;
  ~ScopedAffinity();

 private:
  std::vector<int> before_;
};

}  // namespace sluice
