// One rank's side of a job, which is what the C API's handle stands for.
#ifndef CLIENT_JOB_JOB_H_
#define CLIENT_JOB_JOB_H_

#include <memory>

#include "client/job/average_view.h"
#include "client/job/device_memory.h"
#include "client/job/resumer.h"
#include "client/job/state_access.h"

namespace offloadd {

// Owns the parts of a job, and opens and closes them in order. The C API calls the parts, and each
// part uses only those that are declared above it.
//
// One thread at a time. After a failure that is not a refusal, or any failure of Open, only Close
// may follow.
class Job {
 public:
  Job(std::unique_ptr<JobContext> context, JobOptions options);

  // Collective.
  Status Open(GivenTensors tensors);

  // Frees the job. With kFree the daemon frees the shard, and with kKeep it keeps one that has a
  // name. With kBroken it is told nothing, as if the trainer had died.
  enum class Ending { kFree, kKeep, kBroken };
  static void Close(std::unique_ptr<Job> job, Ending ending);

  const JobOptions& options() const { return options_; }
  JobContext& context() { return *context_; }
  RankExchange& exchange() { return exchange_; }
  const Distribution& distribution() const { return *distribution_; }
  Pipeline& pipeline() { return *pipeline_; }
  EditTracker& edits() { return edits_; }
  TensorTable& tensors() { return tensors_; }
  StateAccess& state() { return state_; }
  Stepper& stepper() { return stepper_; }
  Saver& saver() { return saver_; }
  Loader& loader() { return loader_; }
  DeviceMemory& memory() { return memory_; }
  AverageView& average() { return average_; }
  const Resumer& resumer() const { return resumer_; }

 private:
  const JobOptions options_;
  const std::unique_ptr<JobContext> context_;
  RankExchange exchange_;
  const std::unique_ptr<Distribution> distribution_;
  Plan plan_;
  WeightScanner scanner_;
  const std::unique_ptr<Pipeline> pipeline_;
  EditTracker edits_;
  StepGuess guess_;
  TensorTable tensors_;
  StateAccess state_;
  Stepper stepper_;
  ShardConnector connector_;
  Saver saver_;
  Loader loader_;
  DeviceMemory memory_;
  AverageView average_;
  Resumer resumer_;
};

}  // namespace offloadd

#endif  // CLIENT_JOB_JOB_H_
