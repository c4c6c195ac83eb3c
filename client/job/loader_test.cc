#include "client/job/loader.h"

#include "client/job/test_job.h"

namespace offloadd {
namespace {

TEST(Loader, LoadsWhatOtherRanksSavedInAnotherOrderAndForgetsWhatWasSent) {
  TestRank::Run(2, [](TestRank& self) {
    TestJob job(self);
    ASSERT_OK(job.Open({"a", "b"}));
    ASSERT_OK(job.Train(3));
    ASSERT_OK(job.Save());
  });
  TestJob job;
  ASSERT_OK(job.Open({"b", "a"}));
  ASSERT_OK(job.Send(1, 100));
  ASSERT_OK(job->loader().Load(TestJob::Folder().c_str(), nullptr));
  EXPECT_EQ(job->loader().source(), OFFLOAD_CHECKPOINT);
  ASSERT_OK(job.Train(1));
  EXPECT_EQ(job.weights["a"], Filled(7));
  EXPECT_EQ(job.weights["b"], Filled(9));
  EXPECT_EQ(job.steps(), 2);
}

TEST(Loader, ACheckpointThatDoesNotFitChangesNothing) {
  TestJob saved;
  ASSERT_OK(saved.Open({"a"}));
  ASSERT_OK(saved.Save());
  TestJob job;
  ASSERT_OK(job.Open({"b"}));
  ASSERT_OK(job.Send(0, 1));
  EXPECT_THAT(job->loader().Load(TestJob::Folder().c_str(), nullptr), IsRefusalWith("lacks 'b'"));
  EXPECT_EQ(job->loader().source(), OFFLOAD_FRESH);
  ASSERT_OK(job.Step());
  EXPECT_EQ(job.weights["b"], Filled(9));
}

TEST(Loader, WritesEndInAWholeStepThatOutlivesTheTrainer) {
  TestJob job(TestJob::Named());
  ASSERT_OK(job.Open());
  ASSERT_OK(job->loader().BeginWrites());
  ASSERT_OK(job->state().Write(0, wire::STATE_MASTER, Filled(3).data()));
  ASSERT_OK(job->loader().EndWrites(TestJob::Settings(0.5)));
  job.Close(Job::Ending::kKeep);
  TestJob next(TestJob::Named());
  ASSERT_OK(next.Open());
  EXPECT_EQ(next.weights["a"], Filled(3));
  EXPECT_EQ(next->stepper().settings().groups(0).lr(), 0.5);
}

}  // namespace
}  // namespace offloadd
