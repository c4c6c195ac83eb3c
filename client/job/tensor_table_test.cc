#include "client/job/tensor_table.h"

#include "client/job/test_job.h"

namespace offloadd {
namespace {

TEST(TensorTable, AnAddThatOneRankRefusesChangesNothingOnAny) {
  TestRank::Run(2, [](TestRank& self) {
    TestJob job(self);
    ASSERT_OK(job.Open());
    TensorTable& table = job->tensors();
    std::vector<TensorSpec> more = job.Tensors({"b"});
    if (self.rank == 1) more[0].weights = nullptr;
    EXPECT_THAT(table.Add(more, nullptr), IsRefusalWith("null or misaligned"));
    EXPECT_THAT(table.Add(job.Tensors({self.rank == 0 ? "b" : "c"}), nullptr),
                IsRefusalWith("the ranks differ"));
    EXPECT_THAT(table.IndexOf(1).status(), IsRefusalWith("no tensor 1 in a job of 1"));
    ASSERT_OK(table.Add(job.Tensors({"b"}), nullptr));
    EXPECT_EQ(job.Master(1), Filled(10));
  });
}

TEST(TensorTable, RefusesToAddInsideABackwardPass) {
  TestJob job;
  ASSERT_OK(job.Open());
  ASSERT_OK(job.Send(0, 1));
  EXPECT_EQ(job->tensors().Add(job.Tensors({"b"}), nullptr),
            Invalid("tensors cannot be added inside a backward pass"));
}

TEST(TensorTable, RefusesPartsThatOverlap) {
  TestRank::Run(2, [](TestRank& self) {
    JobOptions options = TestJob::Options();
    options.presharded = true;
    TestJob job(self, options);
    std::vector<TensorSpec> tensors = job.Tensors({"a"});
    tensors[0].part = {self.rank * 19, 20};
    EXPECT_THAT(job->Open(tensors), IsRefusalWith("parts do not make up tensor 'a'"));
  });
}

}  // namespace
}  // namespace offloadd
