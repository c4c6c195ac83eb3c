#include "client/consensus/vote.h"

#include <cmath>

#include "client/consensus/test_ranks.h"

namespace offloadd {
namespace {

// Rank r has a gradient for tensor r only.
GradientSummary SummaryOfRank(int rank) {
  GradientSummary mine = {.sum_squares = {0, 0}, .sent = Flags(2, 0), .edited = Flags(2, 0)};
  mine.sum_squares[rank] = 1 + rank;
  mine.sent[rank] = 1;
  return mine;
}

TEST(Vote, AddsTheSumsAndJoinsTheFlagsInOneRound) {
  TestRank::Run(2, [](TestRank& self) {
    TestExchange t(self);
    const auto joint = VoteOnGradients(*t.context, t.exchange, *NewReplicated(*t.context),
                                       SummaryOfRank(self.rank));
    ASSERT_OK(joint.status());
    EXPECT_OK(joint->status);
    EXPECT_THAT(joint->sum_squares, testing::ElementsAre(1, 2));
    EXPECT_EQ(joint->sent, Flags(2, 1));
    EXPECT_EQ(self.all_gathers, 1);
  });
}

TEST(Vote, RefusesOnAllRanksForAFailureThenAMissingPartThenOtherSettings) {
  TestRank::Run(2, [](TestRank& self) {
    TestExchange t(self);
    GradientSummary mine = SummaryOfRank(self.rank);
    mine.settings = self.rank == 0 ? 0 : UINT64_MAX;
    const auto outcome = [&](const Distribution& distribution) {
      return VoteOnGradients(*t.context, t.exchange, distribution, mine)->status;
    };
    const auto presharded = NewPresharded(*t.context, t.exchange);
    EXPECT_THAT(outcome(*NewReplicated(*t.context)), IsRefusalWith("this step's settings"));
    EXPECT_THAT(outcome(*presharded), IsRefusalWith("on only some ranks"));
    if (self.rank == 1) mine.status = Invalid("a bad rate");
    EXPECT_THAT(outcome(*presharded), IsRefusalWith("a bad rate"));
  });
}

TEST(Vote, TheNormCountsAReplicaOnceAndRefusesOneThatDiffers) {
  const auto stage = [](TestRank& self) {
    TestExchange t(self);
    float weight = 1;
    std::vector<TensorSpec> tensors(2);
    for (TensorSpec& tensor : tensors) {
      tensor.description.set_dtype(static_cast<int>(DType::kFloat32));
      tensor.description.set_slot_dtype(static_cast<int>(DType::kFloat32));
      tensor.weights = &weight;
    }
    tensors[0].description.set_name("replica");
    tensors[1].description.set_name("own");
    tensors[1].sharded = true;
    Plan plan(0, 1, 16);
    wire::Add add;
    ASSERT_OK(plan.Append(tensors, add));
    const auto norm = [&](double replica, bool first_step) {
      return VoteOnNorm(*t.context, t.exchange, plan, {.sum_squares = {replica, 8}}, 2, first_step);
    };
    EXPECT_EQ(*norm(9, true), 2 * std::sqrt(9 + 8 + 8));
    EXPECT_THAT(norm(9 + self.rank, false).status(), IsRefusalWith("'replica' has the same name"));
    weight = static_cast<float>(self.rank);
    EXPECT_THAT(norm(9, true).status(), IsRefusalWith("counts as a replica"));
    EXPECT_FALSE(std::isfinite(*norm(self.rank == 0 ? 9 : INFINITY, false)));
  };
  TestRank::Run(2, stage, TestRank::Group::kModel);
}

}  // namespace
}  // namespace offloadd
