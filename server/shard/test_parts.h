// The fixture of the tests of a shard's parts.
#ifndef SERVER_SHARD_TEST_PARTS_H_
#define SERVER_SHARD_TEST_PARTS_H_

#include <gmock/gmock.h>
#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <concepts>
#include <cstring>
#include <string>

#include "server/shard/shard_parts.h"

namespace offloadd {

// Becomes whichever message is wanted, from protobuf's text format.
struct Text {
  template <std::derived_from<google::protobuf::Message> Message>
  operator Message() const {  // NOLINT(google-explicit-constructor)
    Message message;
    EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &message)) << text;
    return message;
  }
  std::string text;
};

#define EXPECT_OK(status) EXPECT_EQ(status, Status())
#define EXPECT_FAILS(status, text) EXPECT_THAT((status).ToString(), testing::HasSubstr(text))

// Tensor 0 has one element. Tensor 1 shares block 0 with it, and ends in block 1.
inline constexpr int64_t kLongTensor = 140000;
inline constexpr char kTwoTensors[] = R"(
  tensors { name: "short" shape: 1 dtype: 1 slot_dtype: 1 }
  tensors { name: "long" shape: 140000 dtype: 1 slot_dtype: 1 }
  segments { tensor: 0 count: 1 }
  segments { tensor: 1 count: 140000 slot_offset: 64 }
  exchange_bytes: 560064)";
inline constexpr char kThirdTensor[] = R"(
  tensors { name: "third" shape: 4 dtype: 1 slot_dtype: 1 }
  segments { tensor: 2 count: 4 } exchange_bytes: 16)";

inline Headroom AmpleHeadroom() { return {int64_t{1} << 40, "here"}; }

// A shard's parts with those two tensors and no Shard around them.
class PartsTest : public testing::Test {
 protected:
  explicit PartsTest(wire::Storage storage = wire::STORAGE_RAM)
      : root_(ShardRoot::Create(Text{absl::StrCat("world_size: 1 storage: ", storage)}, 0, machine_)
                  .value()) {
    EXPECT_OK(parts_.extents.Add(Text{kTwoTensors}, {}).status());
  }
  ~PartsTest() override { leases_.EndAll("the test is over"); }

  const Layout& layout() const { return parts_.extents.layout(); }
  wire::ShardProgress Progress() const { return ProgressOf(parts_, root_.identity()); }

  float* Slot(int64_t segment) const {
    const Segment& s = layout().segments[segment];
    return s.extent->exchange().At<float>(s.slot_offset);
  }

  // Gives every element of both tensors this gradient.
  Status Deliver(float gradient, int64_t number) {
    for (const int s : {0, 1}) std::fill_n(Slot(s), layout().segments[s].count, gradient);
    return parts_.gradients.Deliver(Text{absl::StrCat("end: 2 number: ", number)});
  }

  // With these settings and a steady gradient, Adam lowers each weight by 0.25 a step.
  Status Prepare() {
    return PrepareStep(
        parts_,
        Text{absl::StrCat("sequence: ", parts_.log.sequence() + 1,
                          " loss_scale: 1 groups { lr: 0.25 beta1: 0.5 eps: 1e-12 }")},
        reply_);
  }

  // Prepares and commits the next step, which starts its update.
  Status Commit(const std::string& fields = R"(scale: 1 updated: "\1\1")") {
    RETURN_IF_ERROR(Prepare());
    return CommitStep(parts_, attachment_,
                      Text{absl::StrCat("sequence: ", parts_.log.sequence() + 1, " ", fields)},
                      reply_);
  }

  void Step(float gradient) {
    EXPECT_OK(Deliver(gradient, parts_.gradients.deliveries() + 1));
    EXPECT_OK(Commit());
    EXPECT_OK(parts_.updater.Finish());
  }

  float Read(wire::State state, int64_t segment, int64_t offset = 0) {
    EXPECT_OK(parts_.state.Read(
        Text{absl::StrCat("count: 1 state: ", state, " segment: ", segment, " offset: ", offset)},
        reply_));
    float value = 0;
    memcpy(&value, reply_.data().data(), std::min(sizeof value, reply_.data().size()));
    return value;
  }

  Resources machine_{64 << 20, AmpleHeadroom, 2, testing::TempDir()};
  ShardRoot root_;
  Attachment attachment_{root_.record(), machine_.descriptor_store};
  Leases leases_{machine_.pool, Seconds(60)};
  StepHistory history_;
  ShardParts parts_{root_, leases_, history_};
  wire::Reply reply_;
};

// For what a store in place does otherwise than one that works on copies.
class PartsTestWithStorage : public PartsTest, public testing::WithParamInterface<wire::Storage> {
 protected:
  PartsTestWithStorage() : PartsTest(GetParam()) {}
};

}  // namespace offloadd

#endif  // SERVER_SHARD_TEST_PARTS_H_
