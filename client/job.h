// One rank's side of a job: the pipeline behind the C API, which states the contracts.
#ifndef CLIENT_JOB_H_
#define CLIENT_JOB_H_

#include "client/inbound.h"
#include "client/outbound.h"
#include "client/state_access.h"
#include "client/vote.h"

namespace offloadd {

struct JobOptions {
  std::string address;
  Stream stream = nullptr;
  int64_t bucket_elements = 1 << 23;
  bool accumulate = false;
  bool watch_weights = false;
};

struct StepOptions {
  wire::Prepare prepare;  // Without its sequence number.
  double max_grad_norm = 0;
  Stream stream = nullptr;
  bool overflowed = false;
};

// One thread at a time. After a failure other than kInvalidArgument or kResourceExhausted, only
// Close may follow.
class Job {
 public:
  // A failure in place of the tensors or options lets the other ranks hear of it.
  using Tensors = StatusOr<std::vector<TensorSpec>>;

  Job(std::unique_ptr<Rig> rig, JobOptions options);
  Status Open(Tensors tensors);

  // Frees the shard and the job.
  static void Close(std::unique_ptr<Job> job, bool healthy);

  // Ends the collectives, so that the device and the other ranks do not wait on them.
  void Abort();

  Status Add(Tensors tensors, Stream stream);
  Status Send(int64_t tensor, const void* grad, DType dtype, Stream stream);
  Status EndPass();
  Status Discard(int64_t tensor);
  Status Step(StatusOr<StepOptions> options);
  Status Wait(int64_t tensor, Stream stream);
  Status Synchronize();
  Status Refresh(Stream stream);
  Status Rebind(int64_t tensor, void* weights);
  Status Read(int64_t tensor, wire::State state, float* values);
  Status Write(int64_t tensor, wire::State state, const float* values);
  StatusOr<int64_t> Count(const wire::Count& count);

  offload_step_result last_step() const;

 private:
  Status Connect();
  Status Extend(std::vector<TensorSpec> tensors);
  Status CheckIndex(int64_t tensor) const;
  Status CheckArray(const TensorSpec& tensor, const char* role, const void* array,
                    DType dtype) const;
  Status CheckStateCall(int64_t tensor, const float* values) const;
  StatusOr<Ballot> PrepareAndVote(const StatusOr<StepOptions>& options);
  Status Commit(const StepOptions& options, const Ballot& ballot, double unscale, double norm);
  Status MergeEdits(const Flags& edited);

  const std::unique_ptr<Rig> rig_;
  const JobOptions options_;
  Council council_;
  Plan plan_;
  WeightWatch watch_;
  Outbound outbound_;
  Inbound inbound_;
  StateAccess state_;

  Flags edited_;          // The weights have changed, and the master has not followed.
  Flags master_written_;  // The master has changed, and was not yet compared with the weights.
  int64_t sequence_ = 0;
  offload_step_result last_step_ = {};
  double send_seconds_ = 0;
};

}  // namespace offloadd

#endif  // CLIENT_JOB_H_
