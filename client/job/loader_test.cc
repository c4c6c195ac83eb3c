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

TEST(Loader, TheOrderOfBucketsIsThatOfTheSavedRunsFirstStep) {
  TestRank::Run(2, [](TestRank& self) {
    const auto order_after = [](TestJob& job, const std::vector<int64_t>& tensors) {
      for (const int64_t tensor : tensors) EXPECT_OK(job.Send(tensor, 1));
      EXPECT_OK(job.Step());
      wire::Prepare kept;
      job->stepper().AddOwnSettings(kept);
      const auto& order = kept.bucket_order();
      return std::vector<int64_t>(order.begin(), order.end());
    };
    TestJob saved(self);
    ASSERT_OK(saved.Open({"a", "b", "c"}));
    const std::vector<int64_t> first = order_after(saved, {0, 1, 2});
    ASSERT_OK(saved.Save());
    TestJob other(self);
    ASSERT_OK(other.Open({"a", "b", "c"}));
    EXPECT_NE(order_after(other, {2, 1, 0}), first);
    TestJob loaded(self);
    ASSERT_OK(loaded.Open({"a", "b", "c"}));
    ASSERT_OK(loaded->loader().Load(TestJob::Folder().c_str(), nullptr));
    EXPECT_EQ(order_after(loaded, {2, 1, 0}), first);
  });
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
