#include "client/job/resumer.h"

#include "client/job/test_job.h"

namespace offloadd {
namespace {

JobOptions WithFolder() {
  JobOptions options = TestJob::Named();
  options.resume_folder = TestJob::Folder();
  return options;
}

TEST(Resumer, TakesOverLiveStateWithTheTensorsInAnotherOrder) {
  TestRank::Run(2, [](TestRank& self) {
    TestJob first(self, TestJob::Named());
    ASSERT_OK(first.Open({"a", "b"}));
    EXPECT_FALSE(first->resumer().attached());
    ASSERT_OK(first.Train(3));
    first.Close(Job::Ending::kBroken);

    TestJob second(self, TestJob::Named());
    ASSERT_OK(second.Open({"b", "a"}));
    EXPECT_TRUE(second->resumer().attached());
    EXPECT_FALSE(second->resumer().left_cleanly());
    EXPECT_EQ(second->loader().source(), OFFLOAD_LIVE);
    ASSERT_OK(second.Train(1));
    EXPECT_EQ(second.weights["a"], Filled(7));
    EXPECT_EQ(second.weights["b"], Filled(9));
  });
}

TEST(Resumer, TakesTheNewerOfLiveStateAndACheckpoint) {
  for (const int live_steps : {1, 3}) {
    TestJob saved;
    ASSERT_OK(saved.Open());
    for (int step = 0; step < 2; ++step) ASSERT_OK(saved.Train());
    ASSERT_OK(saved.Save());
    TestJob live(TestJob::Named());
    ASSERT_OK(live.Open());
    for (int step = 0; step < live_steps; ++step) ASSERT_OK(live.Train());
    live.Close(Job::Ending::kKeep);

    TestJob job(WithFolder());
    ASSERT_OK(job.Open());
    EXPECT_EQ(job->loader().source(), live_steps > 2 ? OFFLOAD_LIVE : OFFLOAD_CHECKPOINT);
    EXPECT_EQ(job.weights["a"], Filled(live_steps > 2 ? 7 : 8));
  }
}

TEST(Resumer, AScriptThatDoesNotFitLeavesTheRunningTrainerAlone) {
  TestJob running(TestJob::Named());
  ASSERT_OK(running.Open({"a"}));
  ASSERT_OK(running.Train());
  EXPECT_THAT(TestJob(TestJob::Named()).Open({"b"}), IsRefusalWith("the running job"));
  EXPECT_OK(running.Train());
}

TEST(Resumer, StateThatIsNoWholeStepIsALossWithoutACheckpoint) {
  TestJob first(TestJob::Named());
  ASSERT_OK(first.Open());
  ASSERT_OK(first.Train());
  ASSERT_OK(first->loader().BeginWrites());
  ASSERT_OK(first->state().Write(0, wire::STATE_MASTER, Filled(3).data()));
  first.Close(Job::Ending::kBroken);
  EXPECT_TRUE(absl::IsDataLoss(TestJob(TestJob::Named()).Open()));
}

}  // namespace
}  // namespace offloadd
