#include "base/affinity.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <set>

#include "base/text.h"

namespace sluice {
namespace {

// Room for 8192 CPUs.
using CpuMask = std::array<cpu_set_t, 8>;
constexpr int kMaskBits = 8 * sizeof(CpuMask);

void allow_only(const std::vector<int>& cpus) {
  if (cpus.empty()) return;
  CpuMask mask = {};
  for (const int cpu : cpus) CPU_SET_S(cpu, sizeof(mask), mask.data());
  sched_setaffinity(0, sizeof(mask), mask.data());
}

// The kernel's lists look like "0-3,8,10-11".
std::vector<int> read_number_list(const std::filesystem::path& file) {
  std::ifstream stream(file);
  std::vector<int> numbers;
  for (int first = 0; stream >> first; stream.ignore()) {
    int last = first;
    if (stream.peek() == '-') stream.ignore() >> last;
    for (int number = first; number <= last; ++number) numbers.push_back(number);
  }
  return numbers;
}

int count_cores(const std::vector<int>& cpus, const std::filesystem::path& root) {
  std::set<int> cores;
  for (const int cpu : cpus) {
    const std::vector<int> siblings = read_number_list(
        root / concat("sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list"));
    cores.insert(siblings.empty() ? cpu : siblings.front());
  }
  return static_cast<int>(cores.size());
}

}  // namespace

std::vector<int> allowed_cpus() {
  CpuMask mask = {};
  sched_getaffinity(0, sizeof(mask), mask.data());
  std::vector<int> cpus;
  for (int cpu = 0; cpu < kMaskBits; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof(mask), mask.data())) cpus.push_back(cpu);
  }
  return cpus;
}

int allowed_cores(const std::filesystem::path& root) { return count_cores(allowed_cpus(), root); }

int host_cores(const std::filesystem::path& root) {
  const std::vector<int> online = read_number_list(root / "sys/devices/system/cpu/online");
  return count_cores(online.empty() ? allowed_cpus() : online, root);
}

NumaNodes numa_nodes(const std::filesystem::path& root) {
  const std::filesystem::path folder = root / "sys/devices/system/node";
  const std::vector<int> allowed = allowed_cpus();
  NumaNodes nodes;
  for (const int node : read_number_list(folder / "online")) {
    std::vector<int> cpus = read_number_list(folder / concat("node", node) / "cpulist");
    std::erase_if(cpus, [&](int cpu) { return !std::ranges::binary_search(allowed, cpu); });
    if (!cpus.empty()) nodes.push_back(std::move(cpus));
  }
  return nodes;
}

std::vector<int> numa_cpus_of_rank(int rank, int ranks, const std::filesystem::path& root) {
  const NumaNodes nodes = numa_nodes(root);
  // Ranks have equal thread counts, so unequal shares would leave the slowest slower still.
  const auto count = static_cast<int>(nodes.size());
  if (ranks < 2 || count < 2 || (ranks % count != 0 && count % ranks != 0)) return {};
  std::vector<int> cpus;
  const int first = rank * count / ranks;
  for (int node = first; node < first + std::max(1, count / ranks); ++node)
    cpus.insert(cpus.end(), nodes[node].begin(), nodes[node].end());
  return cpus;
}

ScopedAffinity::ScopedAffinity(const std::vector<int>& cpus)
    : before_(cpus.empty() ? cpus : allowed_cpus()) {
  allow_only(cpus);
}

ScopedAffinity::~ScopedAffinity() { allow_only(before_); }

}  // namespace sluice
