// For the tests of a job's parts: a small job on the host, with a real daemon.
#ifndef CLIENT_JOB_TEST_JOB_H_
#define CLIENT_JOB_TEST_JOB_H_

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "client/consensus/test_ranks.h"
#include "client/job/job.h"
#include "tests/test_daemon.h"

namespace offloadd {

// Plain SGD on fp32 weights that start at 10, so that a step takes away the mean gradient.
class TestJob {
 public:
  static constexpr int64_t kCount = 40;  // Of each tensor.

  static JobOptions Options() {
    static const TestDaemon daemon;
    return {.address = daemon.address(),
            .bucket_elements = 32,
            .watch_weights = true,
            .algorithm = wire::ALGORITHM_SGD};
  }

  // Those of a job that resumes under the running test's name.
  static JobOptions Named() {
    JobOptions options = Options();
    options.name = testing::UnitTest::GetInstance()->current_test_info()->name();
    options.attach = true;
    return options;
  }

  // A folder that is the running test's own.
  static std::string Folder() { return std::filesystem::path(testing::TempDir()) / Named().name; }

  static StepOptions Settings(double rate = 1) {
    StepOptions options;
    options.prepare.set_loss_scale(1);
    options.prepare.add_groups()->set_lr(rate);
    return options;
  }

  // These two make a job that is not open yet.
  explicit TestJob(JobOptions options = Options())
      : job_(std::make_unique<Job>(
            std::make_unique<JobContext>(NewHostDevice(), NewOneRank(), NewOneRank(),
                                         WaitLimit{Seconds(60)}),
            std::move(options))) {}
  explicit TestJob(TestRank& rank, JobOptions options = Options())
      : job_(std::make_unique<Job>(rank.NewContext(), std::move(options))) {}
  ~TestJob() { Close(Job::Ending::kFree); }

  Job* operator->() { return job_.get(); }

  std::vector<TensorSpec> Tensors(const std::vector<std::string>& names) {
    std::vector<TensorSpec> tensors;
    for (const std::string& name : names) {
      TensorSpec& tensor = tensors.emplace_back();
      tensor.description.set_name(name);
      tensor.description.add_shape(kCount);
      tensor.description.set_dtype(static_cast<int>(DType::kFloat32));
      tensor.description.set_slot_dtype(static_cast<int>(DType::kFloat32));
      tensor.weights = weights.try_emplace(name, kCount, 10.0F).first->second.data();
    }
    return tensors;
  }

  Status Open(const std::vector<std::string>& names = {"a"}) { return job_->Open(Tensors(names)); }
  void Close(Job::Ending ending) {
    if (job_) Job::Close(std::move(job_), ending);
  }

  Status Send(int64_t tensor, float gradient) {
    const std::vector<float> values(kCount, gradient);
    return job_->stepper().Send(tensor, values.data(), DType::kFloat32, nullptr);
  }
  Status Step() {
    RETURN_IF_ERROR(job_->stepper().Step(Settings()));
    return job_->stepper().Synchronize();
  }
  Status Train(float gradient = 1) {
    RETURN_IF_ERROR(Send(0, gradient));
    return Step();
  }
  Status Save() {
    RETURN_IF_ERROR(job_->saver().Start(Folder().c_str(), std::nullopt).status());
    return job_->saver().Finish();
  }

  std::vector<float> Master(int64_t tensor = 0) {
    std::vector<float> values(kCount);
    EXPECT_OK(job_->state().Read(tensor, wire::STATE_MASTER, values.data()));
    return values;
  }
  int64_t steps() { return job_->stepper().last_step().number; }

  std::map<std::string, std::vector<float>> weights;

 private:
  std::unique_ptr<Job> job_;
};

inline std::vector<float> Filled(float value) { return std::vector<float>(TestJob::kCount, value); }

}  // namespace offloadd

#endif  // CLIENT_JOB_TEST_JOB_H_
