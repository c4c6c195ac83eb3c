// A job's steps: send, prepare, vote, commit, wait.
#ifndef CLIENT_JOB_STEPPER_H_
#define CLIENT_JOB_STEPPER_H_

#include <cstdint>
#include <utility>

#include "client/consensus/vote.h"
#include "client/job/tensor_table.h"
#include "offload.h"

namespace offloadd {

// Takes the steps, and remembers the last one. Tensors have the caller's numbers, and offload.h and
// binding_api.h state the contracts.
//
// It borrows what it is made from. One thread at a time. A step that is refused is refused on all
// ranks, and keeps the gradients. Any other failure ends the job.
class Stepper {
 public:
  Stepper(JobContext& context, RankExchange& exchange, const JobOptions& options,
          const Distribution& distribution, Pipeline& pipeline, const TensorTable& tensors,
          EditTracker& edits, StepGuess& guess);

  Status Expect(const GivenStep& options);
  void ExpectOnlyWhenTold() { expects_last_settings_ = false; }
  Status Send(int64_t tensor, const void* grad, DType dtype, Stream stream);
  Status EndPass();
  Status Discard(int64_t tensor);
  Status Step(GivenStep options);
  Status RefuseStep(const Status& why, bool data_ranks_know);
  Status Wait(int64_t tensor, Stream stream);
  Status Await(int64_t tensor);
  Status Synchronize();

  // Reads, or first sets, the steps of a tensor or of the job.
  StatusOr<int64_t> Count(const wire::Count& count);

  offload_step_result last_step() const;

  // Those of the last step, or those that came with the state.
  const wire::Prepare& settings() const { return settings_; }
  void set_settings(wire::Prepare settings) { settings_ = std::move(settings); }

  // Adds to `settings` what the library itself keeps with a step, for a trainer that resumes.
  void AddOwnSettings(wire::Prepare& settings) const;

  // Tells the daemon the ranks' decision on step `sequence`, and changes nothing here. Besides
  // Step, a trainer that resumes calls it to finish a step that the one before had voted on.
  StatusOr<wire::Reply> Commit(int64_t sequence, const wire::Prepare& settings, Flags sent,
                               double norm, double waited_seconds = 0) const;

  // Goes on from the daemon's step, after a take-over or a load, and brings back the weights that
  // RefillSlots has put in the slots. `shard` is the reply to that.
  Status ContinueFrom(wire::ShardProgress shard);

 private:
  StatusOr<GradientSummary> AgreeOnGradients(const GivenStep& options);
  StatusOr<GradientSummary> PrepareAndVote(const GivenStep& options);
  Status Prepare(const StepOptions& options, GradientSummary& mine);
  GradientSummary SummaryOf(const Status& failure) const;

  JobContext& context_;
  RankExchange& exchange_;
  const JobOptions& options_;
  const Distribution& distribution_;
  GradientSender& sender_;
  WeightReceiver& receiver_;
  const TensorTable& tensors_;
  const Plan& plan_;
  EditTracker& edits_;
  StepGuess& guess_;

  int64_t sequence_ = 0;  // Of the last commit. Skipped steps count too.
  wire::Prepare settings_;
  bool expects_last_settings_ = true;
  offload_step_result last_step_ = {};
  double send_seconds_ = 0;  // Since the last step.
};

}  // namespace offloadd

#endif  // CLIENT_JOB_STEPPER_H_
