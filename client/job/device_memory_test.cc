#include "client/job/device_memory.h"

#include "client/job/test_job.h"

namespace offloadd {
namespace {

TEST(DeviceMemory, TheWeightsComeBackAtAnotherAddressWithTheCallersEdits) {
  for (const int ranks : {1, 2}) {
    TestRank::Run(ranks, [](TestRank& self) {
      TestJob job(self);
      ASSERT_OK(job.Open({"a", "b"}));
      ASSERT_OK(job.Train());
      job.weights["b"] = Filled(3);
      ASSERT_OK(job->tensors().Rebind(1, job.weights["b"].data()));
      ASSERT_OK(job->memory().Release(true, nullptr));
      EXPECT_TRUE(job->context().all_buffers().empty());
      EXPECT_THAT(job->memory().CheckHeld(), IsRefusalWith("offload_reacquire"));
      std::ranges::fill(job.weights["b"], 0);
      std::vector<float> moved = Filled(0);
      ASSERT_OK(job->tensors().Rebind(0, moved.data()));
      ASSERT_OK(job->memory().Reacquire(nullptr));
      EXPECT_EQ(moved, Filled(9));
      EXPECT_EQ(job.weights["b"], Filled(3));
      ASSERT_OK(job.Train());
      EXPECT_EQ(moved, Filled(8));
    });
  }
}

TEST(DeviceMemory, WaitingGradientsKeepTheWeightsButNotTheBuffers) {
  TestRank::Run(2, [](TestRank& self) {
    TestJob job(self);
    ASSERT_OK(job.Open());
    ASSERT_OK(job.Send(0, 1));
    ASSERT_OK(job->stepper().EndPass());
    EXPECT_THAT(job->memory().Release(true, nullptr), IsRefusalWith("gradients wait"));
    ASSERT_OK(job->memory().Release(false, nullptr));
    ASSERT_OK(job->memory().Reacquire(nullptr));
    ASSERT_OK(job.Step());
    EXPECT_EQ(job.weights["a"], Filled(9));
  });
}

}  // namespace
}  // namespace offloadd
