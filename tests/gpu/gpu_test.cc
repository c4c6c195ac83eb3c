// The simulation's scenario on a real GPU, with real NCCL. Ranks are processes, which share a GPU
// if there are too few. This process itself never touches CUDA.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <nccl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>

#include "tests/scenario.h"
#include "tests/test_daemon.h"

namespace offloadd {
namespace {

constexpr int kNoGpu = 77;
constexpr uint32_t kSeeds = 24;

struct Rank {
  std::string mode;  // "train", or "die": the last rank is killed in the middle.
  int rank, size;
  std::string id_file, local, remote;
};

// The first rank leaves NCCL's id in a file for the others.
ncclComm_t Join(const Rank& me) {
  ncclUniqueId id = {};
  if (me.rank == 0) {
    ncclGetUniqueId(&id);
    std::ofstream(me.id_file).write(id.internal, sizeof id);
  }
  for (int tries = 0; !std::ifstream(me.id_file).read(id.internal, sizeof id) && tries < 6000;
       ++tries)
    usleep(10'000);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = me.size % 2;  // Both kinds are tested.
  ncclComm_t communicator = nullptr;
  ncclResult_t state = ncclCommInitRankConfig(&communicator, me.size, id, me.rank, &config);
  while (state == ncclInProgress) ncclCommGetAsyncError(communicator, &state);
  return state == ncclSuccess ? communicator : nullptr;
}

int RunRank(const Rank& me) {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) != cudaSuccess) return kNoGpu;
  if (me.size > devices) setenv("NCCL_HOSTID", std::to_string(me.rank).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  cudaSetDevice(me.rank % devices);
  ncclComm_t communicator = Join(me);
  if (communicator == nullptr) return puts("NCCL did not start"), 1;
  const bool dying = me.mode == "die";
  for (uint32_t seed = 0; seed < (dying ? 10'000 : kSeeds / me.size); ++seed) {
    if (dying && seed == 1 && me.rank == me.size - 1) ualarm(50'000, 0);
    const std::string& address = (seed + me.rank) % 3 == 0 ? me.remote : me.local;
    const std::string failure = RunScenario({seed, me.rank, me.size, me.rank % devices,
                                             communicator, address.c_str(), dying ? 10.0 : 60});
    if (failure.empty()) continue;
    puts(failure.c_str());
    return dying && (failure.find("NCCL failed") != std::string::npos ||
                     failure.find("waited 10 s") != std::string::npos)
               ? 0
               : 1;
  }
  ncclCommDestroy(communicator);
  return dying ? 1 : 0;
}

// Returns each rank's exit status, or minus its signal.
std::vector<int> Launch(const char* mode, int size) {
  const TestDaemon daemon;
  const std::string id_file = absl::StrCat(testing::TempDir(), "nccl-id-", getpid());
  std::vector<int> results(size);
  for (int rank = 0; rank < size; ++rank) {
    std::string words[] = {"/proc/self/exe",    mode,    absl::StrCat(rank),
                           absl::StrCat(size),  id_file, daemon.address(),
                           daemon.address(true)};
    std::vector<char*> arguments;
    for (std::string& word : words) arguments.push_back(word.data());
    arguments.push_back(nullptr);
    EXPECT_EQ(
        posix_spawn(&results[rank], arguments[0], nullptr, nullptr, arguments.data(), environ), 0);
  }
  for (int& result : results) {
    int status = 0;
    waitpid(result, &status, 0);
    result = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
  }
  unlink(id_file.c_str());
  return results;
}

class RealRanks : public testing::TestWithParam<int> {};

TEST_P(RealRanks, GiveTheBitsOfASynchronousRun) {
  const std::vector<int> results = Launch("train", GetParam());
  if (results[0] == kNoGpu) GTEST_SKIP() << "there is no GPU";
  EXPECT_THAT(results, testing::Each(0));
}

INSTANTIATE_TEST_SUITE_P(Gpu, RealRanks, testing::Values(1, 2, 3));

TEST(Gpu, ARankWhosePeerIsKilledGetsAnErrorAndCanExit) {
  const std::vector<int> results = Launch("die", 2);
  if (results[0] == kNoGpu) GTEST_SKIP() << "there is no GPU";
  EXPECT_THAT(results, testing::ElementsAre(0, -SIGALRM));
}

}  // namespace
}  // namespace offloadd

int main(int argc, char** argv) {
  if (argc == 7 && argv[1][0] != '-') {
    return offloadd::RunRank(
        {argv[1], std::stoi(argv[2]), std::stoi(argv[3]), argv[4], argv[5], argv[6]});
  }
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
