#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <filesystem>
#include <thread>

#include "base/handles.h"
#include "kernels/dtype.h"
#include "offload_cpp.h"
#include "tests/test_daemon.h"

extern "C" double TrainAsFirstRelease(const char* address, float weights[2]);

namespace offloadd {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::FloatEq;
using testing::FloatNear;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr offload_group kGroup = {.lr = 0.5, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8};
constexpr int64_t kCount = 4;

class CApi : public testing::TestWithParam<bool> {
 protected:
  offload_options Options() const { return {.address = daemon_.address(GetParam())}; }
  offload_tensor Weights() {
    return {.name = "w",
            .shape = &kCount,
            .dimensions = 1,
            .dtype = OFFLOAD_FLOAT32,
            .weights = weights_};
  }

  TestDaemon daemon_;
  float weights_[kCount] = {1, 1, 1, 1};
  const float ones_[kCount] = {1, 1, 1, 1};
};

TEST_P(CApi, AProgramOfTheFirstReleaseStillTrains) {
  EXPECT_EQ(TrainAsFirstRelease(Options().address, weights_), 5);
  EXPECT_THAT(weights_, ElementsAre(FloatEq(0.5), FloatEq(1.5), 1, 1));
}

TEST_P(CApi, Fp32GradientsKeepTheirPrecisionWith16BitWeights) {
  BFloat16 weights[kCount] = {};
  offload_tensor tensor = Weights();
  tensor.dtype = OFFLOAD_BFLOAT16;
  tensor.weights = weights;
  const float gradient[kCount] = {1.001F, 1.001F, 1.001F, 1.001F};
  EXPECT_THAT([&] { offload::Job(Options(), {tensor}).Send(0, gradient, OFFLOAD_FLOAT32); },
              ThrowsMessage<offload::Error>(HasSubstr("set its grad_dtype")));
  tensor.grad_dtype = OFFLOAD_FLOAT32;
  offload::Job job(Options(), {tensor});
  job.Send(0, gradient, OFFLOAD_FLOAT32);
  job.Step({kGroup});
  job.Read(0, OFFLOAD_EXP_AVG, weights_);
  EXPECT_THAT(weights_, Each(FloatEq(0.1001F)));
  EXPECT_EQ(Widen(weights[3]), -0.5);
}

TEST_P(CApi, AProgramOfTheSecondReleaseGetsGroupsOfItsOwnSize) {
  offload::Job job(Options(), {Weights()});
  job.Step({kGroup, {.lr = 7}});
  offload_step_options restored = {.struct_size = offsetof(offload_step_options, optimizer)};
  offload::Check(offload_restored(job.get(), nullptr, &restored));
  EXPECT_EQ(reinterpret_cast<const double*>(restored.groups)[7 + 1], 7);
  restored.struct_size = sizeof restored;
  offload::Check(offload_restored(job.get(), nullptr, &restored));
  EXPECT_EQ(restored.groups[1].lr, 7);
}

TEST_P(CApi, SgdHasOneStateAndPartsMustMakeUpTheirTensor) {
  offload_options options = Options();
  options.optimizer = OFFLOAD_SGD;
  options.presharded = 1;
  offload_tensor tensor = Weights();
  for (const auto& [count, message] : {std::pair{3, "do not make up"}, {5, "lies outside"}}) {
    tensor.part_count = count;
    EXPECT_THAT([&] { offload::Job(options, {tensor}); },
                ThrowsMessage<offload::Error>(HasSubstr(message)));
  }
  tensor.part_count = kCount;
  offload::Job job(options, {tensor});
  for (int step = 0; step < 2; ++step) {
    job.Send(0, ones_, OFFLOAD_FLOAT32);
    job.Step({{.lr = 1, .beta1 = 0.5}});
  }
  job.Synchronize();
  EXPECT_THAT(weights_, Each(1 - 1 - 1.5));
  EXPECT_EQ(offload_read(job.get(), 0, OFFLOAD_EXP_AVG_SQ, weights_), OFFLOAD_INVALID);
}

TEST_P(CApi, TheAverageIsShownAndNeverBecomesTheMaster) {
  offload_options options = Options();
  options.average = 1;
  options.average_decay = 0.75;
  offload::Job job(options, {Weights()});
  job.Expect({kGroup});
  job.Send(0, ones_, OFFLOAD_FLOAT32);
  job.Step({kGroup});
  offload::Check(offload_show_average(job.get(), 1, nullptr));
  EXPECT_THAT(weights_, Each(FloatNear(0.875, 1e-6)));
  EXPECT_EQ(offload_send(job.get(), 0, ones_, OFFLOAD_FLOAT32, nullptr), OFFLOAD_INVALID);
  offload::Check(offload_refresh(job.get(), nullptr));
  offload::Check(offload_show_average(job.get(), 0, nullptr));
  EXPECT_THAT(weights_, Each(FloatNear(0.5, 1e-6)));
}

TEST_P(CApi, RefreshAndRebindFollowTheCaller) {
  offload::Job job(Options(), {Weights()});
  float moved[kCount] = {3, 3, 3, 3};
  offload::Check(offload_rebind(job.get(), 0, moved));
  offload::Check(offload_refresh(job.get(), nullptr));
  job.Send(0, ones_, OFFLOAD_FLOAT32);
  job.Step({kGroup});
  job.Wait(0);
  EXPECT_THAT(moved, Each(FloatNear(2.5, 1e-6)));
  EXPECT_THAT(weights_, Each(1));
}

TEST_P(CApi, BadTensorsAreNamed) {
  const int64_t huge[] = {int64_t{1} << 40, int64_t{1} << 40};
  const std::pair<std::function<void(offload_tensor&)>, const char*> cases[] = {
      {[](auto& t) { t.name = nullptr; }, "needs a name"},
      {[](auto& t) { t.name = "\xFF"; }, "'\\xff': a name is"},
      {[](auto& t) { t.name = "w"; }, "two tensors are named 'w'"},
      {[](auto& t) { t.dtype = 9; }, "unknown dtype 9"},
      {[](auto& t) { t.grad_dtype = OFFLOAD_FLOAT16; }, "gradients must have"},
      {[](auto& t) { t.group = -1; }, "group -1"},
      {[](auto& t) { t.flags = 4; }, "unknown flags"},
      {[](auto& t) { t.weights = nullptr; }, "weights of tensor 'x' is null"},
      {[&](auto& t) { t.shape = huge, t.dimensions = 2; }, "elements"},
      {[&](auto& t) { t.shape = huge; }, "is available"},
  };
  for (const auto& [damage, message] : cases) {
    offload_tensor tensor = Weights();
    tensor.name = "x";
    damage(tensor);
    EXPECT_THAT(
        [&] {
          offload::Job(Options(), {Weights(), tensor});
        },
        ThrowsMessage<offload::Error>(HasSubstr(message)));
  }
}

TEST_P(CApi, RefusedCallsLeaveTheStepAsItWas) {
  offload::Job job(Options(), {Weights()});
  job.Send(0, ones_, OFFLOAD_FLOAT32);
  const offload_step_options unsized = {};
  for (const offload_status status :
       {offload_send(job.get(), 1, ones_, OFFLOAD_FLOAT32, nullptr),
        offload_send(job.get(), 0, nullptr, OFFLOAD_FLOAT32, nullptr),
        offload_send(job.get(), 0, ones_, 0, nullptr),
        offload_send(nullptr, 0, ones_, OFFLOAD_FLOAT32, nullptr),
        offload_wait(job.get(), -1, nullptr), offload_read(job.get(), 0, 4, weights_),
        offload_set_steps(job.get(), 0, -1), offload_step(job.get(), nullptr, nullptr),
        offload_step(job.get(), &unsized, nullptr)}) {
    EXPECT_EQ(status, OFFLOAD_INVALID);
  }
  EXPECT_THAT([&] { job.Step({}); },
              ThrowsMessage<offload::Error>(HasSubstr("settings for 0 groups")));
  EXPECT_THAT([&] { job.Step({{.lr = -1}}); },
              ThrowsMessage<offload::Error>(HasSubstr("lr is -1")));
  const offload_step_result result = job.Step({kGroup});
  EXPECT_EQ(result.number, 1);
  EXPECT_EQ(result.grad_norm, 2);
}

TEST_P(CApi, AStructFromALaterReleaseIsTakenUnlessItSetsANewField) {
  struct {
    offload_options known;
    int64_t later;
  } options = {Options(), 1};
  options.known.struct_size = sizeof options;
  offload_job* job = nullptr;
  EXPECT_EQ(offload_open(&options.known, nullptr, 0, &job), OFFLOAD_INVALID);
  options.later = 0;
  EXPECT_EQ(offload_open(&options.known, nullptr, 0, &job), OFFLOAD_OK);
  offload_close(job);
}

TEST_P(CApi, ALostDaemonFailsEveryLaterCall) {
  offload_options options = Options();
  options.timeout_seconds = 3;  // Over TCP it would dial again for a minute.
  offload::Job job(options, {Weights()});
  daemon_.Stop();
  EXPECT_THROW(job.Step({kGroup}), offload::Error);
  EXPECT_EQ(offload_wait(job.get(), 0, nullptr), OFFLOAD_DATA_LOSS);
}

TEST_P(CApi, ACancelledJobFailsEveryLaterCallAndKeepsItsName) {
  int cancel = 0;
  offload_options options = Options();
  options.name = "kept";
  options.resume = 1;
  options.cancel = &cancel;
  offload::Job job(options, {Weights()});
  job.Send(0, ones_, OFFLOAD_FLOAT32);
  job.Step({kGroup});
  job.Synchronize();
  cancel = 1;
  EXPECT_EQ(offload_send(job.get(), 0, ones_, OFFLOAD_FLOAT32, nullptr), OFFLOAD_CANCELLED);
  cancel = 0;
  EXPECT_EQ(offload_synchronize(job.get()), OFFLOAD_CANCELLED);
  job.Close();
  EXPECT_EQ(offload::Job(options, {Weights()}).LastStep().number, 1);
}

TEST(Cancelling, EndsAWaitForADaemonThatNeverAnswers) {
  const std::string path = "/tmp/offloadd-silent-" + std::to_string(getpid());
  sockaddr_un address = {.sun_family = AF_UNIX};
  (path + ".fd").copy(address.sun_path, sizeof address.sun_path - 1);
  const UniqueFd listener(socket(AF_UNIX, SOCK_STREAM, 0));
  ASSERT_EQ(bind(listener.get(), reinterpret_cast<sockaddr*>(&address), sizeof address), 0);
  ASSERT_EQ(listen(listener.get(), 1), 0);
  int cancel = 0;
  const std::jthread canceller([&] {
    pollfd connected = {listener.get(), POLLIN, 0};
    poll(&connected, 1, 60'000);
    __atomic_store_n(&cancel, 1, __ATOMIC_RELAXED);
  });
  const offload_options options = {
      .struct_size = sizeof options, .address = path.c_str(), .cancel = &cancel};
  offload_job* job = nullptr;
  EXPECT_EQ(offload_open(&options, nullptr, 0, &job), OFFLOAD_CANCELLED);
  std::filesystem::remove(path + ".fd");
}

TEST_P(CApi, JobsLeaveNoDescriptorsBehind) {
  const auto memfds = [] {
    return std::ranges::count_if(
        std::filesystem::directory_iterator("/proc/self/fd"), [](const auto& entry) {
          std::error_code closed;
          return std::filesystem::read_symlink(entry, closed).string().starts_with("/memfd:");
        });
  };
  for (int i = 0; i < 20; ++i) {
    offload::Job job(Options(), {Weights()});
    job.Send(0, ones_, OFFLOAD_FLOAT32);
    job.Send(0, ones_, OFFLOAD_FLOAT32);
    EXPECT_EQ(job.Step({kGroup}).grad_norm, 4);
    EXPECT_GT(memfds(), 0);
  }
  EXPECT_EQ(memfds(), 0);
}

INSTANTIATE_TEST_SUITE_P(LocalAndRemote, CApi, testing::Bool());

}  // namespace
}  // namespace offloadd
