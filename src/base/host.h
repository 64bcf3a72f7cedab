#pragma once

#include <cstdint>
#include <filesystem>

namespace sluice {

// `root` stands for "/", so that tests can make up a machine.

// The CPUs in the affinity mask, capped by the cgroup's quota.
int usable_cpus(const std::filesystem::path& root = "/");

// Memory that this process can take without swapping or passing its cgroup's limit.
int64_t available_memory(const std::filesystem::path& root = "/");

// The largest resident size that this program has had.
int64_t peak_resident_bytes();

}  // namespace sluice
