// Replacing all of a job's state, from a checkpoint or by the caller's writes.
#ifndef CLIENT_JOB_LOADER_H_
#define CLIENT_JOB_LOADER_H_

#include <cstddef>
#include <span>
#include <string>

#include "client/job/checkpoint_source.h"
#include "client/job/saver.h"

namespace offloadd {

// All ranks begin a load before any writes, and all have written before any ends it. So if a
// trainer dies on the way, the next one can tell whether to abandon the load or to make it again
// (ShardProgress.loading in proto/session.proto).
//
// It borrows what it is made from. One thread at a time. A refusal comes on all ranks and changes
// nothing. Any other failure ends the job.
class Loader {
 public:
  Loader(JobContext& context, RankExchange& exchange, const JobOptions& options, const Plan& plan,
         Pipeline& pipeline, EditTracker& edits, Stepper& stepper, Saver& saver)
      : context_(context),
        exchange_(exchange),
        options_(options),
        plan_(plan),
        pipeline_(pipeline),
        edits_(edits),
        stepper_(stepper),
        saver_(saver) {}

  // offload_load.
  Status Load(const char* folder, Stream stream);

  // offload_private_begin_writes and offload_private_end_writes.
  Status BeginWrites();
  Status EndWrites(GivenStep settings);

  // Where the state came from.
  offload_source source() const { return source_; }
  void set_source(offload_source source) { source_ = source; }

  // The rest also serve a job that resumes.

  // Whether that checkpoint would load into a job of `tensors`. The ranks read its tensors in turn.
  // Collective.
  Status VerifyWhole(const std::string& folder, std::span<const TensorSpec> tensors);

  // Ends this rank's open load, which must have written nothing.
  Status AbandonLoad();

  // Has the daemons put the master's weights in the slots, for Stepper::ContinueFrom. Collective.
  StatusOr<wire::ShardProgress> RefillSlots(bool take_over, bool average = false);

 private:
  StatusOr<CheckpointSource> Open(const char* folder, std::span<const TensorSpec> tensors) const;
  StatusOr<CheckpointSource> OpenAndVerify(const char* folder, wire::Restore& restore) const;
  Status BeginLoad(const std::string& folder, size_t restore_bytes);
  Status AbandonIfRefused(const Status& begun);
  Status DescribeWrites(const GivenStep& settings, wire::Restore& restore);

  JobContext& context_;
  RankExchange& exchange_;
  const JobOptions& options_;
  const Plan& plan_;
  Pipeline& pipeline_;
  EditTracker& edits_;
  Stepper& stepper_;
  Saver& saver_;

  offload_source source_ = OFFLOAD_FRESH;
};

}  // namespace offloadd

#endif  // CLIENT_JOB_LOADER_H_
