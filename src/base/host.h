#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace sluice {

// `root` stands for "/", so that tests can make up a machine.

// The physical cores in the affinity mask, capped by the cgroup's quota.
int usable_cpus(const std::filesystem::path& root = "/");

// The NUMA nodes, if each has equally many of those cores and at least two. Otherwise 1.
int even_numa_nodes(const std::filesystem::path& root = "/");

// Memory that this process can take without swapping or passing its cgroup's limit.
int64_t available_memory(const std::filesystem::path& root = "/");

// The host's memory, or its cgroup's limit if that is less.
int64_t total_memory(const std::filesystem::path& root = "/");

// The largest resident size that this program has had.
int64_t peak_resident_bytes();

// The file of this name beside the library or program that holds the engine.
std::filesystem::path beside_engine(const std::string& name);

}  // namespace sluice
