#include "base/host.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <limits>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "base/affinity.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

// The first word of a file; empty if the file is absent or says "max".
std::optional<int64_t> first_number(const fs::path& file) {
  int64_t value = 0;
  return std::ifstream(file) >> value ? std::optional(value) : std::nullopt;
}

std::optional<int64_t> number_after(const fs::path& file, const std::string& key) {
  std::ifstream stream(file);
  int64_t value = 0;
  for (std::string word; stream >> word;) {
    if (word == key && stream >> value) return value;
  }
  return std::nullopt;
}

// This process's cgroups and their ancestors, in the v2 tree and in v1's tree for `controller`.
std::vector<fs::path> cgroup_folders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    std::istringstream fields(line);
    std::string id;
    std::string controllers;
    std::string group;
    std::getline(std::getline(std::getline(fields, id, ':'), controllers, ':'), group);

    fs::path folder = root / "sys/fs/cgroup";
    if (!controllers.empty()) {
      if ((',' + controllers + ',').find(',' + controller + ',') == std::string::npos) continue;
      folder /= controller;
    }
    folders.push_back(folder);
    for (const fs::path& part : fs::path(group).relative_path()) folders.push_back(folder /= part);
  }
  return folders;
}

}  // namespace

int usable_cpus(const fs::path& root) {
  int64_t cpus = allowed_cores(root);
  for (const fs::path& folder : cgroup_folders(root, "cpu")) {
    int64_t quota = first_number(folder / "cpu.cfs_quota_us").value_or(0);
    int64_t period = first_number(folder / "cpu.cfs_period_us").value_or(0);
    std::ifstream(folder / "cpu.max") >> quota >> period;
    // Rounded down: a thread beyond the quota gets the whole group throttled.
    if (quota > 0 && period > 0) cpus = std::min(cpus, quota / period);
  }
  return static_cast<int>(std::max<int64_t>(cpus, 1));
}

int even_numa_nodes(const std::filesystem::path& root) {
  const NumaNodes nodes = numa_nodes(root);
  const auto count = static_cast<int>(nodes.size());
  const bool are_even = std::ranges::all_of(
      nodes, [&](const std::vector<int>& cpus) { return cpus.size() == nodes.front().size(); });
  return count > 0 && are_even && usable_cpus(root) >= 2 * count ? count : 1;
}

int64_t available_memory(const fs::path& root) {
  struct Files {
    const char* limit;
    const char* usage;
    const char* key_prefix;
  };
  constexpr std::array kVersions = {
      Files{"memory.max", "memory.current", ""},
      Files{"memory.limit_in_bytes", "memory.usage_in_bytes", "total_"}};

  const auto kibibytes = number_after(root / "proc/meminfo", "MemAvailable:");
  int64_t available = kibibytes ? *kibibytes * 1024 : std::numeric_limits<int64_t>::max();
  for (const fs::path& folder : cgroup_folders(root, "memory")) {
    for (const Files& files : kVersions) {
      const auto limit = first_number(folder / files.limit);
      if (!limit) continue;
      int64_t used = first_number(folder / files.usage).value_or(0);
      for (const char* reclaimable : {"active_file", "inactive_file"}) {
        const std::string key = std::string(files.key_prefix) + reclaimable;
        used -= number_after(folder / "memory.stat", key).value_or(0);
      }
      available = std::min(available, *limit - std::clamp<int64_t>(used, 0, *limit));
    }
  }
  return available;
}

int64_t total_memory(const fs::path& root) {
  const auto kibibytes = number_after(root / "proc/meminfo", "MemTotal:");
  int64_t total = kibibytes ? *kibibytes * 1024 : std::numeric_limits<int64_t>::max();
  for (const fs::path& folder : cgroup_folders(root, "memory")) {
    for (const char* limit : {"memory.max", "memory.limit_in_bytes"})
      total = std::min(total, first_number(folder / limit).value_or(total));
  }
  return total;
}

int64_t peak_resident_bytes() {
  return number_after("/proc/self/status", "VmHWM:").value_or(0) * 1024;
}

// dladdr would give a program's name only as it was typed.
fs::path beside_engine(const std::string& name) {
  const auto address = reinterpret_cast<uintptr_t>(&beside_engine);
  std::ifstream maps("/proc/self/maps");
  uintptr_t first = 0;
  uintptr_t end = 0;
  char dash = 0;
  for (std::string rest; maps >> std::hex >> first >> dash >> end && std::getline(maps, rest);) {
    if (first <= address && address < end)
      return fs::path(rest.substr(rest.find('/'))).replace_filename(name);
  }
  return name;
}

}  // namespace sluice
