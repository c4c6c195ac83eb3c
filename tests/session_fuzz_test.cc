// Requests that no library would send: against a model, and at random.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <optional>
#include <thread>

#include "absl/strings/str_format.h"
#include "server/rpc/session.h"
#include "server/rpc/test_requests.h"
#include "tests/mutate.h"

namespace offloadd {
namespace {

using absl::StrFormat;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

class Requests : public testing::Test {
 protected:
  bool Say(Session& session, const std::string& text) {
    session.Handle(Parse(text).SerializeAsString(), reply_);
    return reply_.code() == 0;
  }

  Resources resources_{256 << 20,
                       [] {
                         return Headroom{int64_t{1} << 40, "here"};
                       },
                       2, testing::TempDir()};
  Registry registry_{resources_, Seconds(0)};
  wire::Reply reply_;
};

// One weight, by the rules of session.proto. With beta1 = 0.5 its moment shows every step applied.
struct Model {
  bool Deliver(int64_t number, float gradient) {
    if (number < 1) return false;
    if (number <= delivery) return true;
    if (sum && !accumulating) return false;
    sum = sum.value_or(0) + gradient;
    delivery = number;
    prepared = false;
    return true;
  }
  bool Prepare(int64_t step) {
    prepared |= step == sequence + 1;
    return step == sequence + 1;
  }
  bool Commit(int64_t its_epoch, int64_t step, bool skip) {
    if (its_epoch != epoch) return false;
    if (step == sequence && sequence > 0) return true;
    if (step != sequence + 1 || !prepared || (!skip && !sum)) return false;
    if (!skip) moment += (*sum - moment) / 2;
    steps += skip ? 0 : 1;
    ++sequence;
    return Discard();
  }
  bool Discard() {
    sum.reset();
    prepared = false;
    return true;
  }

  int64_t epoch = 1, sequence = 0, delivery = 0, steps = 0;
  bool accumulating = false, prepared = false;
  std::optional<float> sum;
  float moment = 0;
};

// A request with numbers around the right ones, and whether the model takes it.
std::pair<std::string, bool> Draw(Model& model, std::mt19937& random) {
  const auto near = [&](int64_t right) {
    return right + (random() % 2 == 0 ? 0 : static_cast<int>(random() % 4) - 2);
  };
  const int64_t step = near(model.sequence + 1);
  switch (random() % 16 / 5) {
    case 0: {
      const int64_t number = near(model.delivery + 1);
      return {StrFormat("deliver { end: 1 number: %d }", number), model.Deliver(number, 2)};
    }
    case 1:
      return {
          StrFormat("prepare { sequence: %d loss_scale: 1 groups { beta1: 0.5 eps: 1 } }", step),
          model.Prepare(step)};
    case 2: {
      const int64_t epoch = near(model.epoch);
      const bool skip = random() % 4 == 0;
      return {StrFormat(R"(commit { epoch: %d sequence: %d skip: %d scale: 1 updated: "\1" })",
                        epoch, step, skip),
              model.Commit(epoch, step, skip)};
    }
    default:
      if (random() % 4 != 0) return {"discard { end: 1 }", model.Discard()};
      return {"reserve {}", model.accumulating = true};
  }
}

TEST_F(Requests, ThatAreRepeatedLateReorderedOrStaleFollowTheModel) {
  int64_t steps = 0;
  for (int seed = 0; seed < FuzzRounds(30); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Model model;
    std::list<Session> sessions;  // The first is the trainer's, and the rest have been replaced.
    const auto open = [&](const char* mode, int64_t epoch) {
      Session& session = sessions.emplace_back(registry_, Caller());
      const bool taken = Say(
          session,
          StrFormat(
              R"(open { version: 2 name: "j" job_id: 1 world_size: 1 storage: %d mode: %s epoch: %d })",
              seed % 2, mode, epoch));
      if (taken) sessions.splice(sessions.begin(), sessions, std::prev(sessions.end()));
      return taken;
    };
    ASSERT_TRUE(open("MODE_CREATE", 0));
    ASSERT_TRUE(Say(
        sessions.front(),
        R"(add { tensors { name: "w" shape: 1 dtype: 1 slot_dtype: 1 } segments { count: 1 } exchange_bytes: 4 })"));
    for (int turn = 0; turn < 300; ++turn) {
      if (random() % 30 == 0) {
        ASSERT_TRUE(open("MODE_ATTACH", 0));
        ASSERT_EQ(reply_.epoch(), ++model.epoch);
        ASSERT_EQ(reply_.progress().has_prepared(), model.prepared);
        ASSERT_FALSE(open("MODE_RECONNECT", model.epoch - 1));
      }
      ASSERT_TRUE(random() % 30 != 0 || open("MODE_RECONNECT", model.epoch));
      if (Model unchanged = model; sessions.size() > 1) {
        ASSERT_FALSE(Say(*std::next(sessions.begin(), 1 + random() % (sessions.size() - 1)),
                         Draw(unchanged, random).first));
      }
      ASSERT_TRUE(Say(sessions.front(), R"(put { data: "\0\0\0\100" })"));  // 2.0f
      const auto [request, taken] = Draw(model, random);
      ASSERT_EQ(Say(sessions.front(), request), taken) << request << ": " << reply_.error();
      ASSERT_TRUE(Say(sessions.front(), "read { state: STATE_EXP_AVG count: 1 }"));
      ASSERT_EQ(reply_.data(), std::string(reinterpret_cast<char*>(&model.moment), 4));
      ASSERT_TRUE(Say(sessions.front(), "count {}"));
      ASSERT_EQ(reply_.steps(), model.steps);
    }
    steps += model.steps;
    ASSERT_TRUE(Say(sessions.front(), "close {}"));
  }
  EXPECT_GT(steps, 100);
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
    case FieldDescriptor::CPPTYPE_BOOL:
      return set.SetBool(&message, field, edge % 2 != 0);
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return Damage(*set.MutableMessage(&message, field), random);
    default:
      return set.ClearField(&message, field);
  }
}

constexpr char kCommit[] = R"(commit { epoch: 1 sequence: 1 scale: 1 updated: "\1\1" })";

// Who sends what: a trainer, a reader, and the trainer that takes over.
const std::pair<int, const char*> kScript[] = {
    {0, R"(open { version: 2 name: "j" job_id: 1 world_size: 1 })"},
    {0, kAdd},
    {0, R"(put { data: "abcd" })"},
    {0, "deliver { end: 2 number: 1 }"},
    {0, "reserve {}"},
    {0, "deliver { end: 2 number: 2 }"},
    {0,
     R"(writes { writes { segment: 1 offset: 131055 state: STATE_MASTER dtype: 2 data: "abcd" } })"},
    {0, kPrepare},
    {1, "open { version: 2 job_id: 1 mode: MODE_BORROW }"},
    {1, "describe {}"},
    {0, kCommit},
    {1, "fetch { states: 3 }"},
    {0, "await { end: 1 }"},
    {0, "get { size: 4 }"},
    {0, "read { segment: 1 state: STATE_EXP_AVG count: 9 }"},
    {0, "count { set: true }"},
    {0, "discard { end: 1 }"},
    {0, "add { number: 2 }"},
    {0, "retract { number: 2 }"},
    {0, "add {}"},
    {2, R"(open { version: 2 name: "j" mode: MODE_ATTACH })"},
    {2, "refill_slots { take_over: true }"},
    {2, "describe {}"},
    {2, R"(begin_load { folder: "f" restore_bytes: 99 })"},
    {2, "abandon_load {}"},
    {2, "begin_load {}"},
    {2, "restore { tensor_steps: [1, 2] settings { loss_scale: 1 } }"},
    {2, "close { keep: true clean: true }"},
};

std::string Spoil(wire::Request request, std::mt19937& random) {
  const auto* kind = wire::Request::descriptor()->FindFieldByNumber(request.kind_case());
  while (random() % 8 == 0)
    Damage(*wire::Request::GetReflection()->MutableMessage(&request, kind), random);
  return random() % 30 == 0 ? Mutate(request.SerializeAsString(), random)
                            : request.SerializeAsString();
}

TEST_F(Requests, ThatAreDamagedOrShuffledHarmNoOtherJob) {
  Session bystander(registry_, {.user = 1});
  for (const char* text :
       {"open { version: 1 job_id: 2 world_size: 1 }", kAdd, R"(put { data: "\0\0\0\100" })"}) {
    ASSERT_TRUE(Say(bystander, text));
  }
  const int64_t granted = resources_.budget.granted();
  // This thread is the reader too, so another must end the leases that it waits on.
  std::jthread ticker([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); usleep(3000)) {
      for (const auto& shard : registry_.All()) shard->leases().EndAll("time is up");
    }
  });
  std::mt19937 random(1);
  int64_t refused = 0;
  for (int64_t round = 0; round < FuzzRounds(500); ++round) {
    const Caller caller = {.user = 2, .takes_descriptors = round % 3 == 0};
    Session sessions[] = {{registry_, caller}, {registry_, caller}, {registry_, caller}};
    for (size_t i = 0; i < std::size(kScript); ++i) {
      const auto& [who, text] = kScript[random() % 16 == 0 ? random() % std::size(kScript) : i];
      wire::Request request = Parse(text);
      if (i == 0 && request.has_open())
        request.mutable_open()->set_storage(round % 4 == 0 ? wire::STORAGE_NVME
                                                           : wire::STORAGE_RAM);
      sessions[who].Handle(Spoil(request, random), reply_);
      refused += reply_.code() != 0 ? 1 : 0;
    }
    registry_.Tick();
  }
  ticker = {};
  registry_.Tick();
  EXPECT_THAT(refused,
              testing::AllOf(testing::Gt(FuzzRounds(500)), testing::Lt(FuzzRounds(500) * 15)));
  EXPECT_EQ(resources_.budget.granted(), granted);
  for (const char* text : {"deliver { end: 2 number: 1 }", kPrepare, kCommit,
                           "read { state: STATE_EXP_AVG count: 1 }"}) {
    ASSERT_TRUE(Say(bystander, text));
  }
  EXPECT_EQ(reply_.data(), std::string("\0\0\x80\x3F", 4));  // 1.0f
}

}  // namespace
}  // namespace offloadd
