#include "client/job/saver.h"

#include "client/job/test_job.h"

namespace offloadd {
namespace {

TEST(Saver, ASaveHoldsTheStepAtWhichItBeganAndOutlivesTheJob) {
  TestJob job;
  ASSERT_OK(job.Open());
  ASSERT_OK(job.Train());
  const auto save = job->saver().Start(TestJob::Folder().c_str(), TestJob::Settings(0.5));
  ASSERT_OK(save.status());
  ASSERT_OK(job.Train());
  job.Close(Job::Ending::kFree);
  ASSERT_OK((*save)->Wait());

  TestJob later;
  ASSERT_OK(later.Open());
  ASSERT_OK(later->loader().Load(TestJob::Folder().c_str(), nullptr));
  EXPECT_EQ(later.weights["a"], Filled(9));
  EXPECT_EQ(later->stepper().settings().groups(0).lr(), 0.5);
}

TEST(Saver, ABadFolderOnOneRankIsRefusedOnAllAndTheJobGoesOn) {
  TestRank::Run(2, [](TestRank& self) {
    TestJob job(self);
    ASSERT_OK(job.Open());
    const std::string folder = self.rank == 0 ? TestJob::Folder() : "";
    EXPECT_THAT(job->saver().Start(folder.c_str(), std::nullopt).status(),
                IsRefusalWith("folder has no name"));
    EXPECT_OK(job.Train());
  });
}

}  // namespace
}  // namespace offloadd
