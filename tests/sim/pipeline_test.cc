// The whole pipeline, with a real daemon, on SIMULATED GPUs.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <barrier>
#include <thread>

#include "absl/strings/str_join.h"
#include "client/capi/binding_api.h"
#include "offload_cpp.h"
#include "tests/scenario.h"
#include "tests/sim/sabotage.h"
#include "tests/sim/simulation.h"
#include "tests/test_daemon.h"

namespace offloadd {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

const TestDaemon& SharedDaemon() {
  static const TestDaemon daemon;
  return daemon;
}

// Runs `rank_main` on a thread for each rank.
sim::Report RunRanks(sim::Settings settings, int size,
                     const std::function<void(int, void*)>& rank_main) {
  sim::Begin(settings);
  const std::vector<void*> communicators = sim::NewCommunicators(size, settings.seed % 5 < 3);
  {
    std::vector<std::jthread> ranks(size);
    for (int r = 0; r < size; ++r) ranks[r] = std::jthread(rank_main, r, communicators[r]);
  }
  return sim::End();
}

// Returns what went wrong, or nothing.
std::string Simulate(sim::Settings settings, int size, double timeout = 60) {
  std::vector<std::string> failures(size);
  const sim::Report report = RunRanks(settings, size, [&](int rank, void* communicator) {
    const bool remote = (settings.seed + rank) % 3 == 0;
    failures[rank] = RunScenario(
        {settings.seed, rank, size, rank, communicator, SharedDaemon().address(remote), timeout});
  });
  const bool blocked = report.blocking_copies > 0 && settings.pinnable_bytes > 0;
  return absl::StrCat(absl::StrJoin(failures, ""), absl::StrJoin(report.violations, "; "),
                      blocked ? "a copy could have blocked the host" : "");
}

// One bf16 tensor on one simulated GPU. It is its own gradient.
class OneTensor {
 public:
  OneTensor(int rank, void* communicator, int64_t count, offload_options options) {
    cudaSetDevice(rank);
    cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking);
    cudaMalloc(&weights_, count * 2);
    cudaMemsetAsync(weights_, 0x3C, count * 2, stream_);
    const offload_collective ranks = {.struct_size = sizeof ranks, .nccl_comm = communicator};
    options.address = SharedDaemon().address();
    options.device = OFFLOAD_CUDA;
    options.device_index = rank;
    options.stream = stream_;
    options.data_parallel = &ranks;
    job.emplace(options, std::vector<offload_tensor>{{.name = "w",
                                                      .shape = &count,
                                                      .dimensions = 1,
                                                      .dtype = OFFLOAD_BFLOAT16,
                                                      .weights = weights_}});
  }
  ~OneTensor() {
    job.reset();
    cudaStreamDestroy(stream_);
    cudaFree(weights_);
  }
  void Train() { Train(stream_); }
  void Train(cudaStream_t of_step) {
    job->Wait(0, stream_);
    job->Send(0, weights_, OFFLOAD_BFLOAT16, stream_);
    job->Step({{.lr = 1e-3, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8}}, {.stream = of_step});
  }

  // The first weight's bits, as a stream that has waited for nothing sees them.
  uint16_t Peek() {
    uint16_t bits = 0;
    cudaStream_t other = nullptr;
    cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking);
    cudaMemcpyAsync(&bits, weights_, sizeof bits, cudaMemcpyDefault, other);
    cudaStreamSynchronize(other);
    cudaStreamDestroy(other);
    return bits;
  }

  offload_status AddItselfAgain() {
    const int64_t count = 100;
    const offload_tensor more = {.struct_size = sizeof more,
                                 .name = "more",
                                 .shape = &count,
                                 .dimensions = 1,
                                 .dtype = OFFLOAD_BFLOAT16,
                                 .weights = weights_};
    return offload_add(job->get(), &more, 1, stream_);
  }

  std::optional<offload::Job> job;

 private:
  cudaStream_t stream_ = nullptr;
  void* weights_ = nullptr;
};

// Closes a job whose new weights wait behind a slow kernel. Returns what went wrong, or nothing.
std::string CloseBehindSlowWork() {
  const sim::Report report = RunRanks({}, 1, [](int rank, void* communicator) {
    OneTensor trainer(rank, communicator, 2000, {});
    cudaStream_t slow = nullptr;
    cudaStreamCreateWithFlags(&slow, cudaStreamNonBlocking);
    sim::Enqueue(slow, [] { std::this_thread::sleep_for(Seconds(0.2)); });
    trainer.Train(slow);
    trainer.job->Wait(0, slow);
    trainer.job.reset();
    cudaStreamDestroy(slow);
  });
  return absl::StrJoin(report.violations, "; ");
}

class Ranks : public testing::TestWithParam<int> {};

TEST_P(Ranks, GiveTheBitsOfASynchronousRun) {
  const char* more = getenv("SEEDS");
  const int seeds = more == nullptr ? 2 : std::stoi(more);
  for (int i = 0; i < seeds; ++i) {
    const uint32_t seed = GetParam() * 1000 + i;
    ASSERT_EQ(Simulate({seed}, GetParam()), "") << "seed " << seed;
  }
}

INSTANTIATE_TEST_SUITE_P(Simulated, Ranks, testing::Range(1, 9));

const char* const kSafeguards[] = {
    sim::kPinning,
    sim::kUnpinning,
    "a gradient to be packed",
    "a bucket to be reduced",
    "a buffer's gradients to be copied",
    "gradients to reach the host",
    "the caller's use of the weights",
    "a buffer's last weights to be unpacked",
    "weights to reach the device",
    "a layer's weights to be unpacked",
    "all weights to be unpacked",
    "queued device work",
    "a small copy",
    "the work left at closing",
};

TEST(Safeguards, AreAllListedHere) {
  for (uint32_t seed = 0; seed < 12; ++seed) ASSERT_EQ(Simulate({seed}, 1 + seed % 2), "");
  EXPECT_THAT(sim::SafeguardsSeen(), testing::UnorderedElementsAreArray(kSafeguards));
}

TEST(Closing, WaitsForTheDevice) { EXPECT_EQ(CloseBehindSlowWork(), ""); }

void DieIfMissed(const char* safeguard) {
  sim::Remove(safeguard);
  if (!CloseBehindSlowWork().empty()) _exit(1);
  constexpr uint32_t kSeeds = 500;
  for (uint32_t seed = 0; seed < kSeeds; ++seed) {
    if (!Simulate({seed}, 1 + static_cast<int>(seed / 2 % 2), 5).empty()) break;
    if (seed == kSeeds - 1) _exit(0);
  }
  _exit(1);
}

class SafeguardDeathTest : public testing::TestWithParam<const char*> {};

// In a child, since what goes wrong may be a crash.
TEST_P(SafeguardDeathTest, IsMissedWhenRemoved) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(DieIfMissed(GetParam()), "") << GetParam();
}

INSTANTIATE_TEST_SUITE_P(Simulated, SafeguardDeathTest, testing::ValuesIn(kSafeguards));

TEST(Pinning, WhenRefusedWarnsOnceAndGivesTheSameBits) {
  testing::internal::CaptureStderr();
  const std::string failure = Simulate({.seed = 1, .pinnable_bytes = 0}, 1);
  const std::string said = testing::internal::GetCapturedStderr();
  EXPECT_EQ(failure, "");
  EXPECT_THAT(said, HasSubstr("warning: CUDA failed on pinning"));
  EXPECT_EQ(said.find("warning"), said.rfind("warning"));
}

TEST(Pinning, TakesTheExchangeBuffersExactSize) {
  constexpr int64_t kBytes = 129 * 1024 * 1024 + 512 * 1024;
  const sim::Report report =
      RunRanks({}, 1, [](int rank, void* c) { OneTensor(rank, c, kBytes / 2, {}); });
  EXPECT_THAT(report.pinned_sizes, ElementsAre(kBytes));
  EXPECT_EQ(report.peak_device_bytes[0] - kBytes, 64 << 20) << "four default buckets";
}

TEST(Pinning, IsLeftOutOnRequest) {
  const sim::Report report = RunRanks({}, 1, [](int rank, void* communicator) {
    OneTensor(rank, communicator, 1000, {.pageable = 1}).Train();
  });
  EXPECT_TRUE(report.pinned_sizes.empty());
}

TEST(DeviceMemory, IsTheWeightsFourBucketsAndOneMebibyteForVotes) {
  constexpr int64_t kCount = 6'000'000;
  constexpr int64_t kBucket = 300'000;
  const sim::Report report = RunRanks({}, 3, [](int rank, void* communicator) {
    OneTensor trainer(rank, communicator, kCount, {.bucket_elements = kBucket});
    for (int step = 0; step < 2; ++step) trainer.Train();
  });
  EXPECT_THAT(report.violations, IsEmpty());
  for (int rank = 0; rank < 3; ++rank) {
    EXPECT_NEAR(report.peak_device_bytes[rank], 2 * kCount + 4 * (2 * kBucket) + (1 << 20), 1024);
  }
}

TEST(Pointers, OnTheHostAreRefusedBeforeAKernelSeesThem) {
  RunRanks({}, 1, [](int rank, void* communicator) {
    OneTensor trainer(rank, communicator, 2, {});
    const uint16_t host[2] = {};
    EXPECT_EQ(offload_send(trainer.job->get(), 0, host, OFFLOAD_BFLOAT16, nullptr),
              OFFLOAD_INVALID);
    EXPECT_THAT(offload_last_error(),
                HasSubstr("gradient of tensor 'w' is not in the memory of CUDA device 0"));
    trainer.Train();
  });
}

class LostRank : public testing::TestWithParam<bool> {};

TEST_P(LostRank, EndsTheOthersWaitsAndAbortsTheirCommunicators) {
  const bool reported = GetParam();
  std::barrier together(3);
  const sim::Report report = RunRanks({}, 3, [&](int rank, void* communicator) {
    OneTensor trainer(rank, communicator, 5000,
                      {.bucket_elements = 500, .timeout_seconds = reported ? 60.0 : 5});
    trainer.Train();
    trainer.job->Synchronize();
    together.arrive_and_wait();
    if (rank == 1) return reported ? sim::ReportDeath() : void();
    EXPECT_THAT([&] { trainer.Train(); }, testing::ThrowsMessage<offload::Error>(
                                              HasSubstr(reported ? "NCCL failed" : "waited 5 s")));
    EXPECT_EQ(offload_synchronize(trainer.job->get()), OFFLOAD_PEER_LOST);
    EXPECT_TRUE(sim::WasAborted(communicator));
  });
  EXPECT_THAT(report.violations, IsEmpty());
}

INSTANTIATE_TEST_SUITE_P(Simulated, LostRank, testing::Bool());

TEST(Collectives, ThatBringNothingGiveAnErrorAndNoWeights) {
  for (int lost = 0, finished = 0; finished == 0; ++lost) {
    std::barrier together(2);
    RunRanks({}, 2, [&](int rank, void* communicator) {
      OneTensor trainer(rank, communicator, 1000, {.bucket_elements = 500});
      const int64_t first_lost = sim::CollectivesIssued(communicator) + lost;
      if (rank == 0) sim::LoseCollectivesFrom(first_lost);
      together.arrive_and_wait();
      try {
        trainer.Train();
        offload::Check(offload_private_await(trainer.job->get(), 0));
        EXPECT_LE(sim::CollectivesIssued(communicator), first_lost);
        if (rank == 0) ++finished;
      } catch (const offload::Error& error) {
        EXPECT_EQ(error.status(), OFFLOAD_PEER_LOST) << error.what();
      }
    });
  }
}

TEST(Await, MakesWeightsCurrentOnEveryStream) {
  for (uint32_t seed = 0; seed < 8; ++seed) {
    RunRanks({seed}, 1 + static_cast<int>(seed % 2), [](int rank, void* communicator) {
      OneTensor trainer(rank, communicator, 100, {});
      for (int step = 0; step < 3; ++step) {
        trainer.Train();
        offload::Check(offload_private_await(trainer.job->get(), 0));
        const uint16_t seen = trainer.Peek();
        trainer.job->Synchronize();
        EXPECT_EQ(seen, trainer.Peek());
      }
    });
  }
}

TEST(DeviceFailure, InAnAddChangesNothingOrEndsTheJob) {
  bool failed = true;
  for (int nth = 1; failed; ++nth) {
    RunRanks({}, 1, [&](int rank, void* communicator) {
      OneTensor trainer(rank, communicator, 100, {.watch_weights = 1});
      sim::FailWork(nth);
      const offload_status first = trainer.AddItselfAgain();
      failed = sim::FailWork(0);
      ASSERT_EQ(first != OFFLOAD_OK, failed);
      if (!failed) return;
      EXPECT_EQ(trainer.AddItselfAgain(), first == OFFLOAD_CAPACITY ? OFFLOAD_OK : first) << nth;
    });
  }
}

TEST(DeviceFailure, InAStepIsNeverTakenForARefusal) {
  bool failed = true;
  for (int nth = 1; failed; ++nth) {
    RunRanks({}, 1, [&](int rank, void* communicator) {
      OneTensor trainer(rank, communicator, 1000, {.bucket_elements = 500, .watch_weights = 1});
      sim::FailWork(nth);
      try {
        trainer.Train();
      } catch (const offload::Error& error) {
        EXPECT_EQ(error.status(), OFFLOAD_FAILED) << nth;
      }
      failed = sim::FailWork(0);
    });
  }
}

TEST(SimulationDeathTest, HostCodeCannotTouchDeviceMemory) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  void* memory = nullptr;
  cudaMalloc(&memory, 1);
  EXPECT_DEATH(*static_cast<volatile char*>(memory) = 1, "");
  cudaFree(memory);
}

}  // namespace
}  // namespace offloadd
