// One rank's side of a job: the pipeline behind the C API, which states the contracts.
#ifndef CLIENT_JOB_JOB_H_
#define CLIENT_JOB_JOB_H_

#include <optional>

#include "client/consensus/vote.h"
#include "client/job/background_save.h"
#include "client/job/live_state.h"
#include "client/job/state_access.h"
#include "client/pipeline/gradient_sender.h"
#include "client/pipeline/weight_receiver.h"
#include "proto/limits.h"
#include "storage/checkpoint/reader.h"

namespace offloadd {

struct JobOptions {
  std::string address;
  Stream stream = nullptr;
  int64_t bucket_elements = kDefaultBucketElements;
  bool accumulate = false;
  bool watch_weights = false;
  wire::Storage storage = wire::STORAGE_RAM;
  std::string name;
  bool attach = false;
  std::string resume_folder;
  std::string nvme_dir;
  wire::Algorithm algorithm = wire::ALGORITHM_ADAM;
};

struct StepOptions {
  wire::Prepare prepare;  // Without its sequence number.
  Stream stream = nullptr;
  bool overflowed = false;
};

// One thread at a time. After a failure that is not a refusal, only Close may follow.
class Job {
 public:
  // A failure in place of the tensors or options lets the other ranks hear of it.
  using Tensors = StatusOr<std::vector<TensorSpec>>;

  Job(std::unique_ptr<Rig> rig, JobOptions options);
  Status Open(Tensors tensors);

  // Frees the job, and the shard unless it has a name and is to be kept.
  enum class Ending { kFree, kKeep, kBroken };
  static void Close(std::unique_ptr<Job> job, Ending ending);

  const JobOptions& options() const { return options_; }
  int states() const { return RuleOf(options_.algorithm).schema.size(); }
  bool cancelled() const { return rig_->patience().cancelled(); }
  bool presharded() const { return rig_->presharded(); }

  // Whether the shard has state from an earlier trainer.
  bool attached() const { return attached_; }

  // Ends the collectives, so that the device and the other ranks do not wait on them.
  void Abort();

  Status Add(Tensors tensors, Stream stream);
  Status Send(int64_t tensor, const void* grad, DType dtype, Stream stream);
  Status EndPass();
  Status Discard(int64_t tensor);
  Status Step(StatusOr<StepOptions> options);
  Status Wait(int64_t tensor, Stream stream);
  Status Await(int64_t tensor);
  Status Synchronize();
  Status Refresh(Stream stream);
  Status Rebind(int64_t tensor, void* weights);
  Status Read(int64_t tensor, wire::State state, float* values);
  Status Write(int64_t tensor, wire::State state, const float* values);
  StatusOr<int64_t> Count(const wire::Count& count);

  // These serve client/capi/binding_api.h, which states their contracts.
  Status AgreeOn(Council::Intent intent, bool spans_model, const Status& mine);
  Status RefuseStep(const Status& why, bool data_ranks_know);
  Status BeginWrites();
  Status EndWrites(StatusOr<StepOptions> given);
  bool left_cleanly() const { return left_cleanly_; }
  Status SkipNextScan(int64_t tensor);
  StatusOr<bool> RunBriefly(absl::FunctionRef<Status()> call) { return rig_->RunBriefly(call); }
  void WatchAbandoned(const volatile int* flag) { council_.WatchAbandoned(flag); }

  // Without `settings`, with those of the last step.
  StatusOr<std::shared_ptr<Saving>> Save(const char* folder,
                                         const std::optional<StatusOr<StepOptions>>& settings);
  Status FinishSave();  // Returns only when it is over on all ranks.
  Status Load(const char* folder, Stream stream);

  offload_step_result last_step() const;

  // Those of the last step, or those that came with the state.
  const wire::Prepare& settings() const { return settings_; }
  offload_source source() const { return source_; }

 private:
  // job.cc
  Status CompareOptions();
  Status OpenNew(Tensors tensors, wire::Mode mode);
  Status Connect(wire::Mode mode);
  Status CheckTensors(const Tensors& tensors) const;
  Status CompareTensors(const std::vector<TensorSpec>& tensors);
  Status CheckAlgorithm(wire::Algorithm theirs, const std::string& source) const;
  Status Extend(std::vector<TensorSpec> tensors);
  Status TakeNewWeights(int64_t first);
  void PlanGrew();
  StatusOr<int64_t> IndexOf(int64_t tensor) const;
  Status CheckArray(const TensorSpec& tensor, const char* role, const void* array,
                    DType dtype) const;
  Status CheckValues(int64_t tensor, const float* values) const;
  Status ScanForEdits(Stream stream);
  Status CheckEdits() const;
  Status MergeEdits(const Flags& edited);

  // job_step.cc
  Ballot BallotOf(const Status& failure) const;
  StatusOr<Ballot> Poll(const StatusOr<StepOptions>& options);
  StatusOr<Ballot> PrepareAndVote(const StatusOr<StepOptions>& options);
  void Complete(wire::Prepare& settings) const;
  StatusOr<wire::Reply> Commit(const wire::Prepare& settings, Flags sent, double norm);

  // job_resume.cc
  struct Found {
    std::string folder;  // Empty if there is no checkpoint.
    int64_t steps = 0;
  };
  Status Resume(Tensors tensors);
  Status CheckAgainstRunning(const std::vector<TensorSpec>& tensors) const;
  StatusOr<Survey> SurveyDaemons();
  StatusOr<Found> FindCheckpoint();
  Status StartOver(Tensors tensors, const Survey& survey, const Found& found);
  Status VerifyWhole(const Found& found, const std::vector<TensorSpec>& tensors) const;
  StatusOr<wire::ShardProgress> TakeOver(const Survey& survey);
  Status Attach(std::vector<TensorSpec> tensors, wire::ShardProgress progress);
  Status FinishLoad(const std::string& folder);
  Status RollForward(const Survey& survey);
  Status AdoptPlan(std::vector<TensorSpec> tensors, int64_t extents);
  void Report(const std::string& line) const;

  // job_checkpoint.cc
  struct Loading {
    std::string folder;
    CheckpointReader reader;
    std::vector<int64_t> saved_index;  // For each of our tensors.
  };
  Status BeginCheckpointCall(Council::Intent intent);
  StatusOr<Loading> OpenCheckpoint(const char* folder, std::span<const TensorSpec> tensors) const;
  Status Verify(Loading& loading, wire::Restore& restore);
  Status BeginLoad(const std::string& folder, size_t restore_bytes);
  Status AbandonLoad();
  Status Overwrite(Loading& loading);
  StatusOr<wire::ShardProgress> RefillSlots(bool take_over);
  Status ReturnWeights(wire::ShardProgress progress, offload_source source);

  const std::unique_ptr<Rig> rig_;
  const JobOptions options_;
  Council council_;
  Plan plan_;
  WeightWatch watch_;
  Outbound outbound_;
  Inbound inbound_;
  StateAccess state_;

  Flags edited_;          // The weights have changed, and the master has not followed.
  Flags ever_edited_;     // Between two steps, so that a change after resuming is no surprise.
  Flags master_written_;  // The master has changed, and was not yet compared with the weights.
  std::vector<int64_t> plan_index_;  // For each of the caller's. They differ after attaching.
  wire::Open identity_;
  bool attached_ = false;
  bool left_cleanly_ = false;  // The trainer before this one did.
  bool has_stepped_ = false;   // Since it was opened or loaded.
  bool just_resumed_ = false;  // No step has followed, and nothing has been loaded on purpose.
  offload_source source_ = OFFLOAD_FRESH;
  wire::Prepare settings_;
  std::shared_ptr<Saving> saving_;
  int64_t sequence_ = 0;
  offload_step_result last_step_ = {};
  double send_seconds_ = 0;
};

}  // namespace offloadd

#endif  // CLIENT_JOB_JOB_H_
