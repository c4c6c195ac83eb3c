#include "client/consensus/rank_exchange.h"

#include "client/consensus/test_ranks.h"

namespace offloadd {
namespace {

TEST(RankExchange, GathersAMessageInOneRoundWhateverItsValues) {
  TestRank::Run(2, [](TestRank& self) {
    TestExchange t(self);
    peer::Id mine;
    mine.set_value(self.rank == 0 ? 0 : UINT64_MAX);
    const auto all = t.exchange.Gather(t.context->data(), mine);
    ASSERT_OK(all.status());
    EXPECT_EQ((*all)[0].value(), 0);
    EXPECT_EQ((*all)[1].value(), UINT64_MAX);
    EXPECT_EQ(self.all_gathers, 1);
  });
}

TEST(RankExchange, GathersStringsThatAreLongerThanItsMemory) {
  const std::string text(RankExchange::kScratchBytes, 'x');
  TestRank::Run(3, [&](TestRank& self) {
    TestExchange t(self);
    const auto all =
        t.exchange.GatherAllStrings(std::vector<std::string>{"", text, "y"}[self.rank]);
    ASSERT_OK(all.status());
    EXPECT_TRUE((*all == RankExchange::Grid<std::string>{{"", text, "y"}}));
  });
}

TEST(RankExchange, AgreesOnSuccessInOneRoundAndNamesARankThatFailed) {
  TestRank::Run(2, [](TestRank& self) {
    TestExchange t(self);
    EXPECT_OK(t.exchange.AgreeAll(Status()));
    EXPECT_EQ(self.all_gathers, 1);
    EXPECT_EQ(t.exchange.AgreeAll(self.rank == 1 ? absl::DataLossError("\xff") : Status()),
              absl::DataLossError(self.rank == 1 ? "\xff" : "rank 1: \xff"));
  });
}

TEST(RankExchange, TheBytesOfAnEarlierRoundAreNotTakenForThisOnes) {
  TestRank::Run(2, [](TestRank& self) {
    TestExchange t(self);
    ASSERT_OK(t.exchange.Announce(RankExchange::Intent::kStep).status());
    self.loses_all_gathers = true;
    EXPECT_EQ(t.exchange.Announce(RankExchange::Intent::kStep).status(),
              NothingArrived(1 - self.rank));
  });
}

TEST(RankExchange, AMessageOfAnotherKindIsAnError) {
  TestRank::Run(2, [](TestRank& self) {
    TestExchange t(self);
    if (self.rank == 1) return t.exchange.GatherStrings(t.context->data(), "?").IgnoreError();
    peer::Id mine;
    mine.set_value(1);
    EXPECT_EQ(t.exchange.GatherUneven(t.context->data(), mine).status(), UnreadableMessage(1));
  });
}

TEST(RankExchange, AStepJoinsAPassButOtherCallsMustBeTheSame) {
  using Intent = RankExchange::Intent;
  TestRank::Run(2, [](TestRank& self) {
    TestExchange t(self);
    EXPECT_TRUE(*t.exchange.Announce(self.rank == 0 ? Intent::kStep : Intent::kPass));
    EXPECT_THAT(t.exchange.Announce(self.rank == 0 ? Intent::kStep : Intent::kLoad).status(),
                IsRefusalWith("rank 0 steps while rank 1 loads"));
    EXPECT_THAT(t.exchange.Announce(Intent::kStep, self.rank == 0).status(),
                IsRefusalWith("has discarded"));
  });
}

TEST(RankExchange, ComparingNamesTheFirstLineThatDiffers) {
  TestRank::Run(2, [](TestRank& self) {
    TestExchange t(self);
    EXPECT_THAT(
        t.exchange.Compare(t.context->data(), std::vector<std::string>(512 + self.rank, "a")),
        IsRefusalWith("rank 0 has no more tensors where rank 1 has a"));
  });
}

}  // namespace
}  // namespace offloadd
