// The step state machine, driven with no socket.
#include "server/session.h"

#include <gmock/gmock.h>
#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>

#include <random>

namespace offloadd {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using testing::HasSubstr;

constexpr char kOpen[] = "open { version: 1 world_size: 1 }";
constexpr char kAdd[] = R"(add {
  tensors { name: "a" shape: 1 dtype: 1 slot_dtype: 1 }
  tensors { name: "b" shape: 140000 dtype: 2 slot_dtype: 2 }
  segments { tensor: 0 count: 1 }
  segments { tensor: 1 count: 140000 slot_offset: 64 }
  exchange_bytes: 280064 })";
constexpr char kPutTwo[] = R"(put { data: "\0\0\0\100" })";  // 2.0f
constexpr char kPrepare[] = "prepare { sequence: 1 loss_scale: 1 groups { lr: 0.5 beta1: 0.5 } }";
constexpr char kCommit[] = R"(commit { epoch: 1 sequence: 1 scale: 1 updated: "\1\0" })";
constexpr char kReadMoment[] = "read { state: STATE_EXP_AVG count: 1 }";

wire::Request Parse(const std::string& text) {
  wire::Request request;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &request)) << text;
  return request;
}

class SessionTest : public testing::Test {
 protected:
  SessionTest() { Expect({kOpen, kAdd, kPutTwo}); }

  std::string Refusal(const std::string& text) {
    outcome_ = session_.Handle(Parse(text), reply_);
    return reply_.error();
  }
  void Expect(std::initializer_list<const char*> texts) {
    for (const char* text : texts) EXPECT_EQ(Refusal(text), "") << text;
  }
  float Moment() {
    Expect({kReadMoment});
    float value = 0;
    memcpy(&value, reply_.data().data(), sizeof value);
    return value;
  }

  Budget budget_{256 << 20, [] { return Headroom{int64_t{1} << 40, "here"}; }};
  Pool pool_{2};
  Registry registry_{{budget_, pool_}};
  Session session_{registry_, "test"};
  Session::Outcome outcome_;
  wire::Reply reply_;
};

TEST_F(SessionTest, ARepeatedCommitAppliesOnce) {
  Expect({"deliver { end: 1 number: 1 }", kPrepare, kCommit, kCommit});
  EXPECT_EQ(reply_.steps(), 1);
  EXPECT_EQ(Moment(), 1);
}

TEST_F(SessionTest, ARepeatedDeliveryCountsOnce) {
  Expect({"deliver { end: 1 number: 1 }", "reserve {}", "deliver { end: 1 number: 1 }",
          "deliver { end: 1 number: 2 }", "deliver { end: 1 number: 2 }", kPrepare});
  EXPECT_THAT(reply_.sum_squares(), testing::ElementsAre(16, 0));
}

TEST_F(SessionTest, RequestsOutOfOrderAreRefusedAndChangeNothing) {
  Expect({kPrepare});
  EXPECT_THAT(Refusal(kCommit), HasSubstr("no gradient"));
  Expect({"deliver { end: 1 number: 1 }"});
  EXPECT_THAT(Refusal(kCommit), HasSubstr("not prepared"));
  EXPECT_THAT(Refusal("deliver { end: 1 number: 2 }"), HasSubstr("before accumulators"));
  EXPECT_THAT(Refusal("prepare { sequence: 2 }"), HasSubstr("cannot follow"));
  EXPECT_THAT(Refusal("await {}"), HasSubstr("no step"));
  Expect({kPrepare});
  EXPECT_THAT(Refusal("commit { epoch: 0 sequence: 1 skip: true }"), HasSubstr("stale"));
  Expect({kCommit});
  EXPECT_EQ(Moment(), 1);
}

TEST_F(SessionTest, ASkippedStepAdvancesTheSequenceAndClearsTheSum) {
  Expect({"reserve {}", "deliver { end: 1 number: 1 }", kPrepare,
          "commit { epoch: 1 sequence: 1 skip: true }"});
  EXPECT_EQ(reply_.steps(), 0);
  Expect({"deliver { end: 1 number: 2 }", "prepare { sequence: 2 loss_scale: 1 groups {} }"});
  EXPECT_THAT(reply_.sum_squares(), testing::ElementsAre(4, 0));
  EXPECT_EQ(Moment(), 0);
}

TEST_F(SessionTest, AClientCannotResizeItsExchangeBuffer) {
  Expect({"add { exchange_bytes: 100000 }"});
  EXPECT_NE(ftruncate(outcome_.fd, 0), 0);
  EXPECT_EQ(errno, EPERM);
}

// Sets one number, at any depth, to a value at some edge.
void Damage(Message& message, std::mt19937& random) {
  constexpr int64_t kEdges[] = {
      0,         1,        2, 3, -1, 63, 140000, 140001, 1 << 20, INT32_MAX, int64_t{1} << 44,
      INT64_MAX, INT64_MIN};
  const auto& set = *message.GetReflection();
  if (message.GetDescriptor()->field_count() == 0) return;
  const auto* field = message.GetDescriptor()->field(
      static_cast<int>(random() % message.GetDescriptor()->field_count()));
  const int64_t edge = kEdges[random() % std::size(kEdges)];
  if (field->is_repeated()) {
    if (set.FieldSize(message, field) == 0) return;
    const int index = static_cast<int>(random() % set.FieldSize(message, field));
    if (field->message_type() != nullptr)
      return Damage(*set.MutableRepeatedMessage(&message, field, index), random);
    return set.SetRepeatedInt64(&message, field, index, edge);
  }
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT64:
      return set.SetInt64(&message, field, edge);
    case FieldDescriptor::CPPTYPE_INT32:
      return set.SetInt32(&message, field, static_cast<int32_t>(edge));
    case FieldDescriptor::CPPTYPE_ENUM:
      return set.SetEnumValue(&message, field, static_cast<int32_t>(edge));
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return set.SetDouble(&message, field, static_cast<double>(edge));
    case FieldDescriptor::CPPTYPE_STRING:
      return set.SetString(&message, field, std::string(random() % 5, 1));
    default:
      return set.ClearField(&message, field);
  }
}

TEST_F(SessionTest, DamagedAndShuffledRequestsHarmNoOtherJob) {
  std::vector<wire::Request> script;
  for (const char* text : {kOpen, kAdd, kPutTwo, "deliver { end: 2 number: 1 }", "reserve {}",
                           "deliver { end: 2 number: 2 }",
                           R"(write { segment: 1 state: STATE_MASTER dtype: 2 data: "abcd" })",
                           kPrepare, kCommit, "await { end: 1 }", "get { size: 4 }", kReadMoment,
                           "count { set: true }", "discard { end: 1 }", "add {}", "retract {}"}) {
    script.push_back(Parse(text));
  }
  const int64_t granted = budget_.granted();
  std::mt19937 random(1);
  int refused = 0;
  for (int round = 0; round < 600; ++round) {
    Session other(registry_, "other");
    for (size_t i = 0; i < script.size(); ++i) {
      wire::Request request = script[random() % 8 == 0 ? random() % script.size() : i];
      const auto* kind = wire::Request::descriptor()->FindFieldByNumber(request.kind_case());
      while (random() % 5 == 0)
        Damage(*wire::Request::GetReflection()->MutableMessage(&request, kind), random);
      other.Handle(request, reply_);
      refused += reply_.code() != 0 ? 1 : 0;
    }
  }
  EXPECT_GT(refused, 600);
  EXPECT_EQ(budget_.granted(), granted);
  Expect({"deliver { end: 1 number: 1 }", kPrepare, kCommit});
  EXPECT_EQ(Moment(), 1);
}

}  // namespace
}  // namespace offloadd
