#include "server/runtime/resources.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <latch>
#include <set>
#include <thread>

namespace offloadd {
namespace {

using testing::HasSubstr;

constexpr int64_t kGiB = int64_t{1} << 30;

class Host : public testing::Test {
 protected:
  Host() { Write("/proc/meminfo", "MemTotal: 99999999 kB\nMemAvailable:   8388608 kB\n"); }
  ~Host() override { std::filesystem::remove_all(root_); }
  void Write(const std::string& path, const std::string& text) {
    std::filesystem::create_directories(std::filesystem::path(root_ + path).parent_path());
    std::ofstream(root_ + path) << text;
  }
  const std::string root_ = testing::TempDir() + "host";
};

TEST_F(Host, WithoutACgroupLimitHasItsAvailableMemory) {
  Write("/proc/self/cgroup", "0::/a\n");
  Write("/sys/fs/cgroup/a/memory.max", "max\n");
  EXPECT_EQ(MemoryHeadroom(root_).bytes, 8 * kGiB);
}

TEST_F(Host, ObeysTheTightestAncestorInCgroupV2AndDiscountsCachedFiles) {
  Write("/proc/self/cgroup", "0::/job/step\n");
  Write("/sys/fs/cgroup/job/step/memory.max", "max\n");
  Write("/sys/fs/cgroup/job/step/cpu.max", "max 100000\n");
  Write("/sys/fs/cgroup/job/memory.max", "4000\n");
  Write("/sys/fs/cgroup/job/memory.current", "3000\n");
  Write("/sys/fs/cgroup/job/memory.stat", "anon 1\ninactive_file 500\nactive_file 200\n");
  Write("/sys/fs/cgroup/job/cpu.max", "50000 100000\n");
  EXPECT_EQ(MemoryHeadroom(root_).bytes, 1700);
  EXPECT_THAT(MemoryHeadroom(root_).bound, HasSubstr("cgroup"));
  EXPECT_EQ(UsableCpus(root_), 1);
}

TEST_F(Host, ReadsCgroupV1InAContainerWhoseMountIsItsOwnGroup) {
  Write("/proc/self/cgroup", "4:memory:/docker/x\n3:cpuset:/\n2:cpu,cpuacct:/docker/x\n");
  Write("/sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n");
  Write("/sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n");
  Write("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
  Write("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(MemoryHeadroom(root_).bytes, 3000);
  EXPECT_EQ(UsableCpus(root_), 1);
}

TEST_F(Host, ObeysCgroupV1sLimitWithSwapAndThatOfAHiddenAncestor) {
  const std::string folder = "/sys/fs/cgroup/memory/memory.";
  Write("/proc/self/cgroup", "4:memory:/job/container\n");
  Write(folder + "limit_in_bytes", "9223372036854771712\n");
  Write(folder + "usage_in_bytes", "1000\n");
  Write(folder + "stat", "hierarchical_memory_limit 4000\n");
  EXPECT_EQ(MemoryHeadroom(root_).bytes, 3000);
  Write(folder + "memsw.limit_in_bytes", "4000\n");
  Write(folder + "memsw.usage_in_bytes", "2500\n");
  EXPECT_EQ(MemoryHeadroom(root_).bytes, 1500);
}

TEST_F(Host, TakesTheTasksOfOneSlurmStepForOneCgroup) {
  const auto above = [&](const std::string& line) {
    Write("/proc/self/cgroup", "1:pids:/\n" + line + "\n");
    return CgroupsAboveTask(root_);
  };
  EXPECT_EQ(above("0::/a/job_7/step_0/user/task_12"), above("0::/a/job_7/step_0/user/task_3"));
  EXPECT_EQ(above("4:memory:/slurm/job_7/step_0/task_1"), above("4:memory:/slurm/job_7/step_0"));
  EXPECT_NE(above("0::/a/job_7/step_0/user/task_0"), above("0::/a/job_7/step_1/user/task_0"));
  EXPECT_NE(above("0::/a/job_7/step_0/task_0/box_1"), above("0::/a/job_7/step_0/task_0/box_2"));
  EXPECT_NE(above("0::/queue/task_0"), above("0::/queue/task_1"));
}

// A SIMULATION of two sockets with interleaved CPU numbers, and GPUs in the other order.
class TwoSockets : public Host {
 protected:
  TwoSockets() {
    Write("/sys/devices/system/node/online", "0-1,4\n");
    Write("/sys/devices/system/node/node0/cpulist", "0,2,4-5\n");
    Write("/sys/devices/system/node/node1/cpulist", "1,3,6-7\n");
    Write("/sys/devices/system/node/node4/cpulist", "\n");  // Only memory.
    Write("/sys/bus/pci/devices/0000:1a:00.0/numa_node", "1\n");
    Write("/sys/bus/pci/devices/0000:b3:00.0/numa_node", "0\n");
    Write("/sys/bus/pci/devices/0000:c0:00.0/numa_node", "-1\n");
  }

  // Each worker's affinity, as it was while it ran a task for a trainer on that GPU.
  std::set<std::vector<int>> CpusFor(Resources& machine, const char* gpu) const {
    wire::Open open;
    if (const auto node = NodeOfPciDevice(root_, gpu)) open.set_numa_node(*node);
    absl::Mutex mutex;
    std::set<std::vector<int>> seen;
    EXPECT_TRUE(machine.For(open)
                    .pool
                    .Run(200,
                         [&](int64_t) {
                           cpu_set_t set;
                           sched_getaffinity(0, sizeof set, &set);
                           std::vector<int> cpus;
                           for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
                             if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
                           }
                           const absl::MutexLock lock(&mutex);
                           seen.insert(cpus);
                           return Status();
                         })
                    .ok());
    return seen;
  }
};

TEST_F(TwoSockets, HaveOnlyTheAllowedCpusAndTheirShareOfTheThreads) {
  const std::vector<NumaNode> nodes = NumaNodes(root_, {1, 2, 3, 7});
  ASSERT_EQ(nodes.size(), 2);
  EXPECT_THAT(nodes[0].cpus, testing::ElementsAre(2));
  EXPECT_THAT(nodes[1].cpus, testing::ElementsAre(1, 3, 7));
  EXPECT_EQ(NumaNodes(root_, {0, 4}).size(), 1);
  Resources machine(
      0, [] { return Headroom(); }, 8, "", nodes);
  wire::Open open;
  for (const auto& [node, threads] : {std::pair(0, 2), {1, 6}, {4, 8}, {-7, 8}}) {
    open.set_numa_node(node);
    EXPECT_EQ(machine.For(open).pool.threads(), threads);
  }
}

TEST_F(TwoSockets, RunEachShardOnItsGpusNode) {
  const std::vector<int> cpus = AllowedCpus();
  if (cpus.size() < 2) GTEST_SKIP() << "there is one CPU";
  Write("/sys/devices/system/node/node0/cpulist", absl::StrCat(cpus[1], ",9000"));
  Write("/sys/devices/system/node/node1/cpulist", absl::StrCat(cpus[0]));
  Resources machine(
      0, [] { return Headroom(); }, 2, "", NumaNodes(root_, cpus));
  using Seen = std::set<std::vector<int>>;
  for (int round = 0; round < 5; ++round) {
    std::jthread other([&] { EXPECT_EQ(CpusFor(machine, "0000:B3:00.0"), Seen{{cpus[1]}}); });
    EXPECT_EQ(CpusFor(machine, "0000:1A:00.0"), Seen{{cpus[0]}});
    EXPECT_EQ(CpusFor(machine, "0000:C0:00.0"), Seen{cpus});
  }
}

Status Succeed() { return {}; }

TEST(Budget, CountsGrantsAgainstTheLimitUntilTheyAreDropped) {
  Budget budget(4 * kGiB, [] { return Headroom{100 * kGiB, "on this host"}; });
  auto first = budget.Admit(3 * kGiB, "a", Succeed);
  ASSERT_TRUE(first.ok());
  const auto second =
      budget.Admit(kGiB, "b", [] { return absl::InternalError("must not allocate"); });
  EXPECT_TRUE(absl::IsResourceExhausted(second.status()));
  EXPECT_THAT(std::string(second.status().message()),
              HasSubstr("b needs 1.00 GiB (1073741824 bytes)"));
  first->reset();
  EXPECT_FALSE(budget.Admit(kGiB, "b", [] { return absl::InternalError(""); }).ok());
  EXPECT_EQ(budget.granted(), 0);
}

TEST(Budget, DoesNotPromiseMemoryThatAnotherJobIsStillTouching) {
  Budget budget(0, [] { return Headroom{4 * kGiB, "on this host"}; });
  const auto outer =
      budget.Admit(3 * kGiB, "a", [&] { return budget.Admit(3 * kGiB, "b", Succeed).status(); });
  EXPECT_THAT(std::string(outer.status().message()), HasSubstr("b needs"));
}

TEST(Budget, KeepsWhatItPromisedForLaterOutOfTheHostsMemory) {
  Budget budget(0, [] { return Headroom{4 * kGiB, "on this host"}; });
  auto first = budget.Admit(kGiB, "a", Succeed, kGiB);
  Budget::Merge(*first, *budget.Admit(2 * kGiB, "a", Succeed, 2 * kGiB));
  EXPECT_FALSE(budget.Admit(kGiB, "b", Succeed).ok());
  first->reset();
  EXPECT_TRUE(budget.Admit(3 * kGiB, "b", Succeed).ok());
}

// A SIMULATION of daemons under one limit, which all find room before any has touched a page.
TEST(Budget, DaemonsThatAdmitTogetherNeverOvercommitAndOneIsAdmitted) {
  constexpr int64_t kLimit = 100 * kGiB, kJob = 60 * kGiB;
  constexpr int kDaemons = 8;
  std::atomic<int64_t> used = 0;
  std::atomic<int> admitted = 0;
  std::latch checked(kDaemons), failed(kDaemons);
  const auto daemon = [&] {
    Budget budget(0, [&] { return Headroom{kLimit - used, "here"}; });
    int tries = 0;
    const auto allocate = [&] {
      if (++tries == 1) checked.arrive_and_wait();
      int64_t mine = 0;
      Status status = budget.Touch(kJob, [&](int64_t offset, int64_t count) {
        EXPECT_EQ(offset, std::exchange(mine, mine + count));
        EXPECT_LE(used += count, kLimit);
        std::this_thread::yield();
        return Status();
      });
      if (tries == 1) failed.arrive_and_wait();  // Nobody gains by another's failure.
      if (!status.ok()) used -= mine;
      return status;
    };
    const Status status =
        Budget::AdmitAmongDaemons([&] { return budget.Admit(kJob, "a job", allocate).status(); });
    admitted += status.ok() ? 1 : 0;
    EXPECT_TRUE(status.ok() || absl::IsResourceExhausted(status));
  };
  std::vector<std::jthread> daemons(kDaemons);
  for (std::jthread& each : daemons) each = std::jthread(daemon);
  daemons.clear();
  EXPECT_EQ(admitted, 1);
  EXPECT_EQ(used, kJob);
}

TEST(Pool, RunsOnAllItsThreadsAndReportsOnlyLeadingTasksAsDone) {
  Pool pool(3);
  std::latch together(3);
  std::latch release(1);
  const auto work = pool.Start(3, [&](int64_t index) {
    together.arrive_and_wait();
    if (index == 1) release.wait();
    return Status();
  });
  EXPECT_EQ(*work->Await(1), 1);
  release.count_down();
  EXPECT_GE(*work->Await(2), 2);
  EXPECT_TRUE(work->AwaitAll().ok());
}

TEST(Pool, LetsSmallWorkPassLargeWork) {
  Pool pool(1);
  std::atomic<bool> small_done = false;
  std::atomic<int64_t> before_small = 0;
  constexpr int64_t kLarge = 20'000;
  const auto large = pool.Start(kLarge, [&](int64_t) {
    if (small_done) return Status();
    ++before_small;
    usleep(100);
    return Status();
  });
  ASSERT_TRUE(pool.Run(2, [](int64_t) { return Status(); }).ok());
  small_done = true;
  ASSERT_TRUE(large->AwaitAll().ok());
  EXPECT_LT(before_small, kLarge);
}

}  // namespace
}  // namespace offloadd
