#include "base/host.h"

#include <gtest/gtest.h>
#include <sched.h>

#include <algorithm>
#include <thread>

#include "support/files.h"

namespace sluice {
namespace {

// A made-up machine with 1024000 bytes available.
class Host : public testing::Test {
 protected:
  Host() { root_.write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:    1000 kB\n"); }

  void join(const std::string& groups) const { root_.write("proc/self/cgroup", groups); }
  void set(const std::string& file, const std::string& value) const {
    root_.write("sys/fs/cgroup/" + file, value + "\n");
  }
  int cpus() const { return usable_cpus(root_.path()); }
  int64_t memory() const { return available_memory(root_.path()); }
  int64_t total() const { return total_memory(root_.path()); }

 private:
  test::ScratchFolder root_;
};

TEST_F(Host, CpusFollowTheAffinityMask) {
  std::jthread([&] {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
    EXPECT_EQ(cpus(), 1);
  });
}

TEST_F(Host, CpusFollowTheTightestQuotaOfCgroupV2) {
  const int unlimited = cpus();
  join("0::/pod/container\n");
  set("pod/container/cpu.max", "max 100000");
  EXPECT_EQ(cpus(), unlimited);
  set("pod/container/cpu.max", "200000 100000");
  EXPECT_EQ(cpus(), std::min(unlimited, 2));
  set("pod/cpu.max", "190000 100000");
  EXPECT_EQ(cpus(), 1);
  set("pod/cpu.max", "10000 100000");
  EXPECT_EQ(cpus(), 1);
}

TEST_F(Host, CpusFollowTheQuotaOfCgroupV1) {
  const int unlimited = cpus();
  join("5:cpuset:/other\n4:cpu,cpuacct:/job\n");
  set("cpu/other/cpu.cfs_quota_us", "100000");
  set("cpu/other/cpu.cfs_period_us", "100000");
  set("cpu/job/cpu.cfs_quota_us", "-1");
  set("cpu/job/cpu.cfs_period_us", "100000");
  EXPECT_EQ(cpus(), unlimited);
  set("cpu/job/cpu.cfs_quota_us", "100000");
  EXPECT_EQ(cpus(), 1);
}

TEST_F(Host, MemoryIsWhatCgroupV2LeavesWithFileCacheCountedAsFree) {
  join("0::/pod/container\n");
  set("pod/container/memory.max", "max");
  EXPECT_EQ(memory(), 1024000);
  set("pod/memory.max", "500000");
  set("pod/memory.current", "400000");
  set("pod/memory.stat", "anon 1\ninactive_file 30000\nactive_file 2000");
  EXPECT_EQ(memory(), 132000);
  set("pod/memory.current", "900000");
  EXPECT_EQ(memory(), 0);
}

TEST_F(Host, TotalMemoryIsTheHostsOrTheTightestLimit) {
  join("0::/pod/container\n");
  set("pod/container/memory.max", "max");
  EXPECT_EQ(total(), 9000 * 1024);
  set("pod/memory.max", "500000");
  set("pod/memory.current", "400000");
  EXPECT_EQ(total(), 500000);
}

TEST_F(Host, MemoryIsWhatCgroupV1Leaves) {
  join("3:memory:/docker/unmounted\n");  // a container sees its own group as the root
  set("memory/memory.limit_in_bytes", "9223372036854771712");
  set("memory/memory.usage_in_bytes", "400000");
  EXPECT_EQ(memory(), 1024000);
  set("memory/memory.limit_in_bytes", "500000");
  set("memory/memory.stat", "inactive_file 7\ntotal_inactive_file 30000");
  EXPECT_EQ(memory(), 130000);
}

}  // namespace
}  // namespace sluice
