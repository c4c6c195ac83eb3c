// The real daemon and library, on a SIMULATED file layer that fails and loses power.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <thread>

#include "kernels/update_rules.h"
#include "offload_cpp.h"
#include "storage/checkpoint/reader.h"
#include "storage/checkpoint/writer.h"
#include "tests/sim/faulty_files.h"
#include "tests/test_daemon.h"

namespace offloadd {
namespace {

namespace fs = std::filesystem;
using testing::AnyOf;
using testing::HasSubstr;

constexpr offload_group kGroup = {.lr = 0.1, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8};

fs::path NewFolder() {
  std::string path = testing::TempDir() + "/XXXXXX";
  return fs::canonical(mkdtemp(path.data()));
}

// Its gradients depend only on the step.
struct Trainer {
  Trainer(const char* address, int64_t count, int32_t storage = OFFLOAD_RAM)
      : weights(count, 1),
        job({.address = address, .timeout_seconds = 60, .storage = storage},
            {{.name = "w",
              .shape = &count,
              .dimensions = 1,
              .dtype = OFFLOAD_FLOAT32,
              .weights = weights.data()}}) {}

  void Step(int passes = 1) {
    std::vector<float> gradient(weights.size());
    const int64_t step = job.LastStep().number;
    for (size_t i = 0; i < gradient.size(); ++i) gradient[i] = static_cast<float>(i % 7 + step);
    for (int pass = 0; pass < passes; ++pass) job.Send(0, gradient.data(), OFFLOAD_FLOAT32);
    job.Step({kGroup}, {.extra = "extra", .extra_bytes = 5});
    job.Synchronize();
  }

  std::vector<float> State() {
    std::vector<float> state = weights;
    for (const offload_state which : {OFFLOAD_MASTER, OFFLOAD_EXP_AVG, OFFLOAD_EXP_AVG_SQ}) {
      state.resize(state.size() + weights.size());
      job.Read(0, which, &state[state.size() - weights.size()]);
    }
    state.push_back(static_cast<float>(job.LastStep().number));
    return state;
  }

  std::vector<float> weights;
  offload::Job job;
};

struct Fault {
  int error;
  bool lasting;
};

class EveryCallFails : public testing::TestWithParam<Fault> {
 protected:
  // Runs `attempt` with the first call failing, then the second, until it makes no more.
  void Sweep(const std::function<void()>& attempt, const std::function<void(offload_status)>& check,
             int least_calls) {
    int calls = 0;
    for (bool failed = true; failed && !HasFailure(); ++calls) {
      SCOPED_TRACE(calls);
      offload_status status = OFFLOAD_OK;
      files_.Fail(calls, GetParam().error, GetParam().lasting);
      try {
        attempt();
      } catch (const offload::Error& error) {
        status = error.status();
        EXPECT_THAT(error.what(), HasSubstr(root_.string()));
        EXPECT_NE(GetParam().error, FaultyFiles::kShort) << error.what();
      }
      failed = files_.Heal();
      EXPECT_TRUE(failed || status == OFFLOAD_OK);
      check(status);
    }
    EXPECT_GE(calls, least_calls);
  }

  const fs::path root_ = NewFolder();
  const std::string saved_ = root_ / "saved";
  FaultyFiles files_{root_};
  TestDaemon daemon_{{.nvme_dir = root_}};
};

TEST_P(EveryCallFails, ASaveLeavesTheOldCheckpointOrTheNew) {
  Trainer trainer(daemon_.address(), 20'000);
  Trainer reader(daemon_.address(), 20'000);
  trainer.job.Save(saved_.c_str());
  std::vector<float> old_state = trainer.State();
  trainer.Step();
  Sweep([&] { trainer.job.Save(saved_.c_str()); },
        [&](offload_status status) {
          EXPECT_THAT(status, AnyOf(OFFLOAD_OK, OFFLOAD_STORAGE));
          reader.job.Load(saved_.c_str());
          EXPECT_TRUE(reader.State() == trainer.State() ||
                      (status != OFFLOAD_OK && reader.State() == old_state));
          trainer.job.Save(saved_.c_str());
          EXPECT_EQ(std::distance(fs::directory_iterator(saved_), {}), 2);
          old_state = trainer.State();
          trainer.Step();
        },
        40);
}

TEST_P(EveryCallFails, ALoadIsWholeOrChangesNothingOrEndsTheJob) {
  Trainer saver(daemon_.address(), 270'000);
  saver.Step();
  saver.job.Save(saved_.c_str());
  auto trainer = std::make_unique<Trainer>(daemon_.address(), 270'000);
  const std::vector<float> fresh = trainer->State();
  Sweep([&] { trainer->job.Load(saved_.c_str()); },
        [&](offload_status status) {
          if (status == OFFLOAD_DATA_LOSS) {
            EXPECT_TRUE(GetParam().lasting);
            EXPECT_THROW(trainer->Step(), offload::Error);
          } else {
            EXPECT_TRUE(trainer->State() == (status == OFFLOAD_OK ? saver.State() : fresh));
          }
          trainer = std::make_unique<Trainer>(daemon_.address(), 270'000);
        },
        20);
}

TEST_P(EveryCallFails, StepsOnNvmeAreWholeOrEndTheJob) {
  constexpr int64_t kCount = 140'001;
  const auto train = [&](std::unique_ptr<Trainer>& trainer, int32_t storage) {
    trainer = std::make_unique<Trainer>(daemon_.address(), kCount, storage);
    trainer->Step();
    trainer->Step(2);
  };
  std::unique_ptr<Trainer> in_ram, trainer;
  train(in_ram, OFFLOAD_RAM);
  Sweep([&] { train(trainer, OFFLOAD_NVME); },
        [&](offload_status status) {
          if (status == OFFLOAD_OK) {
            EXPECT_TRUE(trainer->State() == in_ram->State());
          } else if (status == OFFLOAD_DATA_LOSS && trainer) {
            EXPECT_THROW(trainer->State(), offload::Error);
          }
          trainer.reset();
        },
        14);
}

// The state here is larger than the buffers, so it is read back from the file.
TEST_P(EveryCallFails, ReadsFromNvmeGiveTheRightValuesOrAnError) {
  constexpr int64_t kCount = 18 << 17;
  Trainer trainer(daemon_.address(), kCount, OFFLOAD_NVME);
  files_.Fail(1, GetParam().error, GetParam().lasting);
  std::vector<float> master(kCount);
  const offload_status status = offload_read(trainer.job.get(), 0, OFFLOAD_MASTER, master.data());
  EXPECT_TRUE(files_.Heal());
  if (GetParam().error == FaultyFiles::kShort) {
    EXPECT_TRUE(status == OFFLOAD_OK && master == trainer.weights);
  } else {
    EXPECT_EQ(status, OFFLOAD_DATA_LOSS);
    EXPECT_THAT(offload_last_error(), HasSubstr(root_.string()));
  }
}

INSTANTIATE_TEST_SUITE_P(Simulated, EveryCallFails,
                         testing::Values(Fault{EIO, false}, Fault{EIO, true}, Fault{ENOSPC, false},
                                         Fault{ENOSPC, true}, Fault{FaultyFiles::kShort, false},
                                         Fault{FaultyFiles::kShort, true}));

TEST(Fallbacks, SaySoOnceAndGiveTheSameBits) {
  const fs::path root = NewFolder();
  FaultyFiles files(root);
  files.refuses_direct = files.refuses_nameless = true;
  const TestDaemon daemon({.nvme_dir = root});
  testing::internal::CaptureStderr();
  Trainer first(daemon.address(), 17 << 17, OFFLOAD_NVME);
  const Trainer second(daemon.address(), 9, OFFLOAD_NVME);
  const std::string said = testing::internal::GetCapturedStderr();
  for (const char* notice : {"pread and pwrite", "refuses O_DIRECT"}) {
    EXPECT_THAT(said, HasSubstr(notice));
    EXPECT_EQ(said.find(notice), said.rfind(notice));
  }
  Trainer in_ram(daemon.address(), 17 << 17);
  for (Trainer* trainer : {&first, &in_ram}) trainer->Step(2);
  EXPECT_TRUE(first.State() == in_ram.State());
  EXPECT_TRUE(fs::is_empty(root));
}

TEST(ReadAhead, StartsWithTheFirstGradient) {
  const fs::path root = NewFolder();
  FaultyFiles files(root);
  const TestDaemon daemon({.nvme_dir = root});
  std::atomic<int> calls = 0;
  files.before_call = [&] { ++calls; };
  Trainer trainer(daemon.address(), 32 << 17, OFFLOAD_NVME);
  const int before = calls;
  trainer.job.Send(0, trainer.weights.data(), OFFLOAD_FLOAT32);
  trainer.job.EndPass();
  for (int waited = 0; waited < 30'000 && calls < before + 8; ++waited) usleep(1000);
  EXPECT_GE(calls, before + 8);
}

constexpr int kRanks = 3;

// Each rank has one element of one tensor, and every value is the step. `done` runs when a rank has
// been told that the checkpoint is durable.
void SaveOnRanks(const std::string& folder, int step, const std::function<void()>& done) {
  std::list<CheckpointWriter> writers;
  for (int r = 0; r < kRanks; ++r)
    writers.emplace_back(folder, CheckpointWriter::Position{0, r, {kRanks}}, Seconds(60));
  const std::string name = writers.front().Begin().value();
  Manifest part = {.steps = step, .stages = {{.tensors = {{}}, .tensor_steps = {step}}}};
  part.stages[0].settings.set_loss_scale(1);
  wire::Tensor& tensor = part.stages[0].tensors[0];
  tensor.set_name("w");
  tensor.set_dtype(1);
  tensor.add_shape(kRanks);
  std::vector<std::jthread> ranks;
  for (CheckpointWriter& writer : writers) {
    ranks.emplace_back([&, rank = std::ssize(ranks)] {
      Status status = writer.Join(name);
      status.Update(writer.StartFiles({{"w", rank, rank + 1}}, part.stages[0].rule->schema));
      for (int s = 0; s < 3; ++s)
        status.Update(writer.Append(s, {reinterpret_cast<char*>(&step), 4}));
      status.Update(writer.FinishFiles(part, "extra"));
      EXPECT_TRUE(writer.Conclude(status).ok());
      done();
    });
  }
}

// Zero if there is no checkpoint.
StatusOr<int> StepIn(const std::string& folder) {
  if (!fs::exists(fs::path(folder) / kManifestName)) return 0;
  ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(folder));
  RETURN_IF_ERROR(reader.SelectStage(0));
  for (int i = 0; i < kRanks; ++i) {
    int values[kRanks] = {};
    RETURN_IF_ERROR(reader.Read(0, i % 3, 0, kRanks, reinterpret_cast<char*>(values)));
    RETURN_IF_ERROR(reader.ReadExtra(i).status());
    EXPECT_THAT(values, testing::Each(reader.manifest().steps));
  }
  return reader.manifest().steps;
}

Status SaveAlone(const std::string& folder, int step) {
  CheckpointWriter writer(folder, {0, 0, {1}}, Seconds(0.001));
  ASSIGN_OR_RETURN(const std::string name, writer.Begin());
  Manifest part = {.steps = step, .stages = {{.tensors = {{}}, .tensor_steps = {step}}}};
  part.stages[0].settings.set_loss_scale(1);
  wire::Tensor& tensor = part.stages[0].tensors[0];
  tensor.set_name("w");
  tensor.set_dtype(1);
  tensor.add_shape(1);
  Status status = writer.Join(name);
  if (status.ok()) status = writer.StartFiles({{"w", 0, 1}}, StateSchema(kAdamPlanes));
  for (int s = 0; s < 3 && status.ok(); ++s)
    status = writer.Append(s, {reinterpret_cast<char*>(&step), 4});
  if (status.ok()) status = writer.FinishFiles(part, "");
  return writer.Conclude(status);
}

// Runs a function before one call, as if the caller were suspended there meanwhile.
class SuspendingFiles : public Files {
 public:
  SuspendingFiles(int calls, std::function<void()> meanwhile)
      : calls_(calls), meanwhile_(std::move(meanwhile)) {
    Replace(this);
  }
  ~SuspendingFiles() override { Replace(nullptr); }

  int Open(const std::string& path, int flags, mode_t mode) override {
    return Count(), Files::Open(path, flags, mode);
  }
  int Sync(int /*fd*/) override { return Count(), 0; }
  int Rename(const std::string& from, const std::string& to) override {
    return Count(), Files::Rename(from, to);
  }
  int Remove(const std::string& path) override { return Count(), Files::Remove(path); }
  int MakeFolder(const std::string& path) override { return Count(), Files::MakeFolder(path); }
  int List(const std::string& folder, std::vector<std::string>& names) override {
    return Count(), Files::List(folder, names);
  }

 private:
  void Count() {
    if (calls_-- == 0) meanwhile_();
  }

  int calls_;
  std::function<void()> meanwhile_;
};

TEST(SuspendedSave, AtAnyCallNeitherBlocksNorHarmsItsSuccessor) {
  int calls = 0;
  for (bool suspended = true; std::exchange(suspended, false); ++calls) {
    SCOPED_TRACE(calls);
    const std::string folder = NewFolder();
    bool had_begun = false;
    const SuspendingFiles files(calls, [&] {
      suspended = true;
      had_begun = !fs::is_empty(folder);
      EXPECT_TRUE(SaveAlone(folder, 2).ok());
    });
    const Status woken = SaveAlone(folder, 1);
    Files::Replace(nullptr);
    CheckpointReader reader = CheckpointReader::Open(folder).value();
    ASSERT_EQ(reader.SelectStage(0), Status()) << woken;
    ASSERT_TRUE(reader.Verify(0, 3, 0, 1).ok());
    EXPECT_EQ(reader.manifest().steps, had_begun || !woken.ok() ? 2 : 1);
  }
  EXPECT_GT(calls, 25);
}

TEST(PowerCut, AtAnyCallLeavesAWholeCheckpointNoOlderThanTheLastAcknowledged) {
  const fs::path root = NewFolder();
  const fs::path images = NewFolder();
  std::vector<int> acknowledged_at;  // For each image.
  {
    FaultyFiles files(root);
    std::atomic<int> acknowledged = 0;
    std::mt19937 random(1);
    files.before_call = [&] {
      for (std::mt19937* luck : {&random, &random, static_cast<std::mt19937*>(nullptr)}) {
        acknowledged_at.push_back(acknowledged);
        files.CutPower(images / std::to_string(acknowledged_at.size() - 1), luck);
      }
    };
    for (const int step : {1, 2})
      SaveOnRanks(root / "new" / "folder", step, [&] { acknowledged = step; });
    files.before_call();
  }
  ASSERT_GT(acknowledged_at.size(), 400);
  for (size_t i = 0; i < acknowledged_at.size(); ++i) {
    const StatusOr<int> step = StepIn(images / std::to_string(i) / "new" / "folder");
    ASSERT_TRUE(step.ok()) << step.status();
    ASSERT_GE(*step, acknowledged_at[i]) << "image " << i;
  }
}

}  // namespace
}  // namespace offloadd
