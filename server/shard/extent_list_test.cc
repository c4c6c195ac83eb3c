#include "server/shard/extent_list.h"

#include "server/shard/test_parts.h"

namespace offloadd {
namespace {

class ExtentListTest : public PartsTest {
 protected:
  ExtentList& extents_ = parts_.extents;
};

TEST_F(ExtentListTest, ARepeatedAddMustBeLaidOutAlike) {
  EXPECT_EQ(extents_.Add(Text{absl::StrCat(kTwoTensors, " number: 1")}, {}).value_or(-1),
            layout().extents[0]->exchange().fd());
  EXPECT_FAILS(extents_.Add(Text{"number: 1"}, {}).status(), "other parts of the tensors");
  EXPECT_FAILS(extents_.Add(Text{"number: 3"}, {}).status(), "missing");
  EXPECT_EQ(extents_.size(), 1);
}

TEST_F(ExtentListTest, AnAddIsLinkedAndARetractUnlinksItAndGivesBackItsMemory) {
  const int64_t bytes = extents_.memory_bytes();
  EXPECT_OK(Prepare());
  EXPECT_OK(extents_.Add(Text{kThirdTensor}, {}).status());
  EXPECT_FALSE(parts_.log.prepared());
  EXPECT_EQ(layout().extents[0]->record().next_id, layout().extents[1]->id());
  EXPECT_GT(extents_.memory_bytes(), bytes);
  for (int repeat = 0; repeat < 2; ++repeat) EXPECT_OK(extents_.Retract(Text{"number: 2"}, 1));
  EXPECT_EQ(layout().extents[0]->record().next_id, 0);
  EXPECT_EQ(extents_.memory_bytes(), bytes);
  EXPECT_FAILS(extents_.Retract(Text{"number: 1"}, 1), "no new extent");
}

TEST_F(ExtentListTest, AReadersLayoutStaysAsItWas) {
  const auto shared = extents_.ShareLayout();
  EXPECT_OK(extents_.Add(Text{kThirdTensor}, {}).status());
  EXPECT_EQ(shared->tensors.size(), 2);
  EXPECT_EQ(layout().tensors.size(), 3);
}

TEST_F(ExtentListTest, SumsThatDoNotFitAreGivenToNoExtent) {
  const Budget::Grant rest = machine_.budget.Assume(machine_.budget.Available().bytes - 1000);
  const int64_t granted = machine_.budget.granted();
  EXPECT_TRUE(absl::IsResourceExhausted(extents_.AddSums({})));
  EXPECT_FALSE(extents_.has_sums());
  EXPECT_EQ(machine_.budget.granted(), granted);
}

TEST_F(ExtentListTest, PutAndGetStayInsideTheExchangeBuffer) {
  EXPECT_OK(extents_.Put(Text{R"(offset: 64 data: "abcd")"}));
  EXPECT_OK(extents_.Get(Text{"offset: 65 size: 3"}, reply_));
  EXPECT_EQ(reply_.data(), "bcd");
  for (const char* range : {"extent: 1", "offset: -1", "offset: 9999999 size: 1"}) {
    EXPECT_FAILS(extents_.Get(Text{range}, reply_), "outside");
  }
}

}  // namespace
}  // namespace offloadd
