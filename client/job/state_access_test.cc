#include "client/job/state_access.h"

#include <numeric>

#include "client/job/test_job.h"

namespace offloadd {
namespace {

TEST(StateAccess, EveryRankReadsBackTheWholeTensorThatWasWritten) {
  TestRank::Run(3, [](TestRank& self) {
    TestJob job(self);
    ASSERT_OK(job.Open({"a", "b"}));
    std::vector<float> values(TestJob::kCount);
    std::iota(values.begin(), values.end(), 1);
    ASSERT_OK(job->state().Write(1, wire::STATE_MASTER, values.data()));
    EXPECT_EQ(job.Master(1), values);
    EXPECT_EQ(job.Master(0), Filled(10));
    EXPECT_EQ(job->state().Read(0, wire::STATE_MASTER, nullptr), Invalid("values is null"));
  });
}

TEST(StateAccess, AReadInsideAPassIsRefusedOnlyIfTheRanksShareBuckets) {
  for (const int size : {1, 2}) {
    TestRank::Run(size, [&](TestRank& self) {
      TestJob job(self);
      ASSERT_OK(job.Open());
      ASSERT_OK(job.Send(0, 1));
      EXPECT_EQ(job->state().Read(0, wire::STATE_MASTER, Filled(0).data()),
                size == 1 ? Status() : Invalid("state cannot be read inside a backward pass"));
    });
  }
}

}  // namespace
}  // namespace offloadd
