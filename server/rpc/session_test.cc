// The step state machine, driven with no socket.
#include "server/rpc/session.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/resource.h>

#include <fstream>
#include <sstream>

#include "absl/strings/match.h"
#include "server/rpc/test_requests.h"

namespace offloadd {
namespace {

using testing::HasSubstr;

constexpr char kOpen[] = "open { version: 1 world_size: 1 }";
constexpr char kPutTwo[] = R"(put { data: "\0\0\0\100" })";  // 2.0f
constexpr char kCommit[] = R"(commit { epoch: 1 sequence: 1 scale: 1 updated: "\1\0" })";
constexpr char kReadMoment[] = "read { state: STATE_EXP_AVG count: 1 }";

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

  Resources resources_{256 << 20, [] { return Headroom{int64_t{1} << 40, "here"}; }, 2, ""};
  Budget& budget_ = resources_.budget;
  Registry registry_{resources_, Seconds(0)};
  Session session_{registry_, {.label = "test", .takes_descriptors = true}};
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
  EXPECT_NE(ftruncate(outcome_.fd.get(), 0), 0);
  EXPECT_EQ(errno, EPERM);
}

TEST_F(SessionTest, AnUpdateTrailsAReaderAndOneThatStallsIsFailed) {
  Session trainer(registry_, {.label = "trainer"});
  Session reader(registry_, {.label = "reader"});
  const auto say = [&](Session& session, const char* text) {
    session.Handle(Parse(text), reply_);
    return reply_.error();
  };
  for (const char* text : {"open { version: 2 job_id: 7 world_size: 1 timeout_seconds: 1e-9 }",
                           R"(add { tensors { name: "a" shape: 1048576 dtype: 1 slot_dtype: 1 }
                 segments { count: 1048576 } exchange_bytes: 4194304 })",
                           kPutTwo, "deliver { end: 1 number: 1 }", kPrepare}) {
    ASSERT_EQ(say(trainer, text), "");
  }
  ASSERT_EQ(say(reader, "open { version: 2 job_id: 7 mode: MODE_BORROW }"), "");
  registry_.Tick();  // It holds nothing up yet.
  ASSERT_EQ(say(trainer, R"(commit { epoch: 1 sequence: 1 scale: 1 updated: "\1" })"), "");
  ASSERT_EQ(say(reader, "fetch { states: 3 }"), "");
  EXPECT_EQ(reply_.data(), std::string(kFetchWindowBytes, 0));
  registry_.Tick();
  EXPECT_EQ(say(trainer, "await { end: 1 }"), "");
  EXPECT_THAT(say(reader, "fetch { states: 3 position: 524288 }"), HasSubstr("held up training"));
}

TEST_F(SessionTest, ARequestThatWouldSwellInParsingIsRefused) {
  std::string tensors;
  for (int i = 0; i < 1'700'000; ++i) tensors += std::string_view("\n\0", 2);
  wire::Request request;
  request.GetReflection()->MutableUnknownFields(&request)->AddLengthDelimited(2, tensors);
  session_.Handle(request.SerializeAsString(), reply_);
  EXPECT_THAT(reply_.error(), HasSubstr("a request needs"));
  EXPECT_THAT(std::string(session_.MakeRoom(kMaxMessageBytes).status().message()),
              HasSubstr("needs"));
  EXPECT_FALSE(Session(registry_, {}).MakeRoom(1 << 20).ok());
}

TEST_F(SessionTest, MemoryThatOthersTakeDuringAnAdmissionEndsItAndItIsTriedOnceMore) {
  // Other processes leave nothing from the moment that the state exists, this many times.
  int times = 0;
  const auto headroom = [&] {
    std::stringstream maps;
    maps << std::ifstream("/proc/self/maps").rdbuf();
    const bool taken = absl::StrContains(maps.str(), "offloadd-state") && times-- > 0;
    return Headroom{taken ? 0 : int64_t{1} << 40, "here"};
  };
  Expect({"close {}"});
  Resources resources(0, headroom, 1, "");
  Registry registry(resources, Seconds(0));
  Session session(registry, {.label = "test"});
  const auto add = Parse(R"(add { tensors { name: "a" shape: 1048576 dtype: 1 slot_dtype: 1 }
                                  segments { count: 1048576 } exchange_bytes: 4194304 })");
  session.Handle(Parse(kOpen), reply_);
  const int64_t granted = resources.budget.granted();
  times = 100;
  session.Handle(add, reply_);
  EXPECT_THAT(reply_.error(), HasSubstr("other processes have just taken what was available here"));
  EXPECT_EQ(resources.budget.granted(), granted);
  times = 1;
  session.Handle(add, reply_);
  EXPECT_EQ(reply_.error(), "");
}

TEST_F(SessionTest, ShardsPastTheLimitAreRefused) {
  Resources resources(
      0,
      [] {
        return Headroom{int64_t{1} << 40, "here"};
      },
      1, "");
  Registry registry(resources, Seconds(0));
  std::list<Session> sessions;
  rlimit files = {};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  testing::internal::CaptureStderr();
  for (int i = 0; i <= kMaxShards; ++i) {
    sessions.emplace_back(registry, Caller()).Handle(Parse(kOpen), reply_);
    EXPECT_EQ(reply_.error(), i < kMaxShards ? "" : "the daemon already holds 1024 shards");
  }
  sessions.clear();
  testing::internal::GetCapturedStderr();
}

}  // namespace
}  // namespace offloadd
