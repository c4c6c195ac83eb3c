// The three parts of the early update: LaggingState, Forecaster and SpareKeeper.
#include <thread>

#include "server/shard/admission.h"
#include "server/shard/test_parts.h"

namespace offloadd {
namespace {

constexpr int64_t kEarlyCount = 140000;

// With its settings, each step of SGD takes the scaled gradient from the weight.
class EarlyUpdateTest : public testing::Test {
 protected:
  EarlyUpdateTest() { EXPECT_OK(Add(*shard_, kEarlyCount)); }

  std::shared_ptr<Shard> NewShard(const std::string& fields = "") {
    return shards_.emplace_back(
        Shard::Create(Text{"world_size: 1 algorithm: ALGORITHM_SGD " + fields}, 0, machine_)
            .value());
  }

  static Status Use(Shard& shard, absl::FunctionRef<Status(ShardParts&)> use) {
    const absl::MutexLock lock(shard.trainer_mutex());
    return shard.AfterUpdate(use);
  }
  void With(absl::FunctionRef<void(ShardParts&)> use) {
    EXPECT_OK(Use(*shard_, [&](ShardParts& parts) {
      use(parts);
      return Status();
    }));
  }

  Status Add(Shard& shard, int64_t count) {
    const wire::Add add =
        Text{absl::StrCat(R"(tensors { name: "w" dtype: 2 slot_dtype: 2 shape: )", count,
                          " } segments { count: ", count, " } exchange_bytes: ", 2 * count)};
    return admission_.AdmitShare(shard, [&](RamShare share) {
      return Use(shard, [&](ShardParts& parts) { return parts.extents.Add(add, share).status(); });
    });
  }

  static BFloat16* Slots(ShardParts& parts) {
    return parts.extents.layout().extents[0]->exchange().At<BFloat16>(0);
  }
  static std::string Settings(double rate) {
    return absl::StrCat("loss_scale: 1 groups { lr: ", rate, " }");
  }

  void Expect(const std::string& more = "") {
    reply_.Clear();
    With([&](ShardParts& parts) {
      EXPECT_OK(parts.spares.Expect(
          Text{"least_scale: 1 most_scale: 1 settings { " + Settings(1) + " } " + more}, reply_));
    });
  }

  // Returns once both chunks have their forecasts.
  void Forecast(float gradient) {
    Expect();
    With([&](ShardParts& parts) {
      std::fill_n(Slots(parts), kEarlyCount, Narrow<BFloat16>(gradient));
      EXPECT_OK(DeliverGradients(parts, Text{absl::StrCat("end: 1 last: true number: ",
                                                          parts.gradients.deliveries() + 1)}));
    });
    for (int tries = 0, done = 0; done == 0; ++tries) {
      ASSERT_LT(tries, 10000);
      std::this_thread::sleep_for(Seconds(0.002));
      With([&](ShardParts& parts) {
        done = parts.forecaster.Holds(0) && parts.forecaster.Holds(1) ? 1 : 0;
      });
    }
  }

  // Leaves the update finished, and calls `then` before any idle work.
  void Commit(
      double scale, double rate, absl::FunctionRef<void(ShardParts&)> then = [](ShardParts&) {}) {
    With([&](ShardParts& parts) {
      const std::string sequence = absl::StrCat("sequence: ", parts.log.sequence() + 1, " ");
      EXPECT_OK(PrepareStep(parts, Text{sequence + Settings(rate)}, reply_));
      EXPECT_OK(CommitStep(parts, shard_->attachment(),
                           Text{absl::StrCat(sequence, R"(updated: "\1" scale: )", scale)},
                           reply_));
      EXPECT_OK(parts.updater.Finish());
      weight_ = Widen(Slots(parts)[kEarlyCount - 1]);
      then(parts);
    });
  }

  float SavedMaster() {
    wire::ShardProgress progress;
    EXPECT_OK(shard_->OpenReader(true, progress).value()->Fetch(Text{"states: 1"}, reply_));
    float value = 0;
    memcpy(&value, reply_.data().data(), sizeof value);
    return value;
  }

  Resources machine_{200 << 20, AmpleHeadroom, 2, ""};
  std::vector<std::shared_ptr<Shard>> shards_;
  Shutdown shutdown_;
  Admission admission_{[this] { return shards_; }, Seconds(60), shutdown_};
  std::shared_ptr<Shard> shard_ = NewShard();
  wire::Reply reply_;
  float weight_ = 0;
};

TEST_F(EarlyUpdateTest, AForecastThatHoldsReleasesWeightsWhoseStateLagsUntilItIsRead) {
  Forecast(2);
  Commit(1, 1, [](ShardParts& parts) {
    EXPECT_TRUE(parts.lagging.Lags(parts.extents.layout().blocks[1]));
  });
  EXPECT_EQ(reply_.early(), 1);
  EXPECT_EQ(weight_, -2);
  EXPECT_EQ(SavedMaster(), -2);
}

TEST_F(EarlyUpdateTest, AnotherScaleOrRateTakesTheOrdinaryUpdateFromTheMovedGradient) {
  for (const auto& [scale, rate, weight] : {std::tuple(0.5, 1.0, -1.F), {1, 2, -5}}) {
    Forecast(2);
    Commit(scale, rate);
    EXPECT_EQ(reply_.early(), 0);
    EXPECT_EQ(weight_, weight);
  }
}

TEST_F(EarlyUpdateTest, ANewJobGetsTheOptionalMemoryInTheMiddleOfAStep) {
  Forecast(2);
  Commit(1, 1);
  Forecast(4);
  const int64_t optional = shard_->Summarize().optional_bytes;
  EXPECT_NEAR(optional, 3.4 * kEarlyCount, 0.1 * kEarlyCount);
  const Budget::Grant rest = machine_.budget.Assume(machine_.budget.Available().bytes);
  EXPECT_OK(admission_.Admit(Text{}, [&](int64_t) {
    return machine_.budget.Admit(optional, "a job", [] { return Status(); }).status();
  }));
  EXPECT_EQ(shard_->Summarize().optional_bytes, 0);
  Commit(1, 1);
  EXPECT_EQ(weight_, -6);
  EXPECT_EQ(SavedMaster(), -6);
}

TEST_F(EarlyUpdateTest, OptionalMemoryIsNotTakenWhereItIsShortButRequiredMemoryStays) {
  {
    const Budget::Grant rest =
        machine_.budget.Assume(machine_.budget.Available().bytes - (10 << 20));
    Expect();
    EXPECT_THAT(reply_.spares(), testing::ElementsAre(0));
    Expect("required: true");
  }
  EXPECT_NE(reply_.spares(0), 0);
  EXPECT_EQ(shard_->GiveBackMemory(), SpareKeeper::GivenBack::kNothing);
}

TEST_F(EarlyUpdateTest, SlotsAreLentOnlyBesideSumsAndComeBackAtTheEndOfTheStep) {
  Expect("borrows_spares: true");
  EXPECT_FALSE(reply_.lends_spares());
  With([](ShardParts& parts) {
    EXPECT_FAILS(parts.spares.Share(Text{}).status(), "no spare slots to lend");
    EXPECT_OK(ReserveSums(parts, {}));
  });
  Expect("borrows_spares: true");
  With([](ShardParts& parts) {
    EXPECT_EQ(parts.spares.GiveBack(), SpareKeeper::GivenBack::kLater);
  });
  Forecast(2);
  Commit(1, 1);
  Expect("borrows_spares: true");
  EXPECT_THAT(reply_.spares(), testing::ElementsAre(0));
  EXPECT_EQ(SavedMaster(), -2);
}

}  // namespace
}  // namespace offloadd
