// The caller's tensors: checking them, adding them, and finding them in the plan.
#ifndef CLIENT_JOB_TENSOR_TABLE_H_
#define CLIENT_JOB_TENSOR_TABLE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "client/job/edit_tracker.h"
#include "client/job/options.h"
#include "client/job/step_guess.h"
#include "client/pipeline/pipeline.h"

namespace offloadd {

// The only part that changes the plan. It grows the plan and the daemon's shard on all ranks, or on
// none.
//
// It borrows what it is made from. One thread at a time. A refusal changes nothing, and any other
// failure ends the job.
class TensorTable {
 public:
  TensorTable(JobContext& context, RankExchange& exchange, const JobOptions& options,
              Distribution& distribution, Plan& plan, Pipeline& pipeline, EditTracker& edits,
              StepGuess& guess)
      : context_(context),
        exchange_(exchange),
        options_(options),
        distribution_(distribution),
        plan_(plan),
        pipeline_(pipeline),
        edits_(edits),
        guess_(guess) {}

  const Plan& plan() const { return plan_; }

  // The plan's number for the caller's tensor. They differ only after Adopt.
  StatusOr<int64_t> IndexOf(int64_t tensor) const;

  // These two look at this rank's arguments only. `role` says what the array is to the tensor.
  Status Check(const GivenTensors& tensors) const;
  Status CheckArray(const TensorSpec& tensor, const char* role, const void* array,
                    DType dtype) const;

  // offload_add and offload_rebind.
  Status Add(GivenTensors tensors, Stream stream);
  Status Rebind(int64_t tensor, void* weights);

  // Fills an empty plan as the shard that was attached to has it, whatever the order of `tensors`
  // and however they were added. `source` names that shard in a refusal, after which the job can
  // only be closed. Collective.
  Status Adopt(std::vector<TensorSpec> tensors, const wire::ShardProgress& shard,
               const std::string& source);

 private:
  Status CompareWithOtherRanks(const std::vector<TensorSpec>& tensors);
  Status Extend(std::vector<TensorSpec> tensors);
  void PlanGrew();

  JobContext& context_;
  RankExchange& exchange_;
  const JobOptions& options_;
  Distribution& distribution_;
  Plan& plan_;
  Pipeline& pipeline_;
  EditTracker& edits_;
  StepGuess& guess_;

  std::vector<int64_t> plan_index_;  // For each of the caller's tensors.
};

}  // namespace offloadd

#endif  // CLIENT_JOB_TENSOR_TABLE_H_
