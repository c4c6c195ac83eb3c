#include "server/shard/attachment.h"

#include "server/shard/test_parts.h"

namespace offloadd {
namespace {

using AttachmentTest = PartsTest;

TEST_F(AttachmentTest, ANewEpochFencesOutATrainerThatMayStillWriteToTheSlots) {
  attachment_.BeginEpoch(1, {.label = "first", .takes_descriptors = true});
  EXPECT_FALSE(attachment_.exposed());
  attachment_.BeginEpoch(2, {.label = "second"});
  EXPECT_EQ(attachment_.epoch(), 2);
  EXPECT_FALSE(attachment_.IsHeldBy(1));
  EXPECT_TRUE(attachment_.exposed());
  const int64_t buffer = layout().extents[0]->record().exchange_id;
  EXPECT_OK(RefillSlots(parts_, attachment_, root_.identity(), Text{}, reply_));
  EXPECT_EQ(layout().extents[0]->record().exchange_id, buffer);
  EXPECT_OK(parts_.state.BeginLoad(Text{}));  // A take-over keeps the extents of an open load.
  EXPECT_OK(RefillSlots(parts_, attachment_, root_.identity(), Text{"take_over: true"}, reply_));
  EXPECT_NE(layout().extents.at(0)->record().exchange_id, buffer);
  EXPECT_FALSE(attachment_.exposed());
}

TEST_F(AttachmentTest, ALostConnectionOutlivesTheDaemonAndEndsWithAReconnection) {
  attachment_.BeginEpoch(1, {.label = "trainer"});
  attachment_.LoseConnection();
  Attachment next(root_.record(), machine_.descriptor_store);
  bool ended = false;
  EXPECT_TRUE(next.connection_lost());
  EXPECT_GE(next.TimeWithoutTrainer(ended).count(), 0);
  next.Reconnect(2, {.label = "trainer"});
  EXPECT_FALSE(next.connection_lost());
  EXPECT_LT(next.TimeWithoutTrainer(ended).count(), 0);
  EXPECT_EQ(next.epoch(), 1);
}

}  // namespace
}  // namespace offloadd
