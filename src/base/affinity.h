#pragma once

#include <filesystem>
#include <vector>

namespace sluice {

// The allowed CPUs of a rank's share of the NUMA nodes. Empty if there is nothing to share out.
// `root` stands for "/".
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
