// A checkpoint's files, as the source of one rank's state.
#ifndef CLIENT_JOB_CHECKPOINT_SOURCE_H_
#define CLIENT_JOB_CHECKPOINT_SOURCE_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "client/runtime/job_context.h"
#include "client/runtime/plan.h"
#include "storage/checkpoint/reader.h"

namespace offloadd {

// The stage of a checkpoint that belongs to this rank, with each of the job's tensors paired with a
// saved one. It issues no collective.
//
// It owns the open files, and borrows the context. One thread at a time. Only CopyToDaemon changes
// the job, and after its failure the state is partly overwritten.
class CheckpointSource {
 public:
  // Refuses a checkpoint that does not fit. `folder` is absolute.
  static StatusOr<CheckpointSource> Open(JobContext& context, const std::string& folder,
                                         const UpdateRule& rule,
                                         std::span<const TensorSpec> tensors);

  const std::string& folder() const { return folder_; }

  // Reads all of one tensor, which has `count` elements, to look for damage.
  Status VerifyTensor(int64_t tensor, int64_t count);

  // The rest need a source that was opened with the plan's tensors.

  // The request that ends the load, without its id.
  StatusOr<wire::Restore> ReadRestore();

  // Reads all that CopyToDaemon will, so that damage is found while the job is still untouched.
  Status VerifyShare(const Plan& plan);

  // Decodes the states, which the daemon encodes for `rule`. In one format that changes no bit.
  Status CopyToDaemon(const Plan& plan, const UpdateRule& rule);

 private:
  CheckpointSource(JobContext& context, std::string folder, CheckpointReader reader,
                   std::vector<int64_t> saved_index);

  const Stage& stage() const { return reader_.manifest().stages[context_.model().rank()]; }
  int planes() const { return stage().rule->schema.size(); }
  Status Verify(int64_t tensor, int64_t offset, int64_t count);
  Status ReadWithRetries(int64_t tensor, int state, int64_t offset, int64_t count, char* to);

  JobContext& context_;
  std::string folder_;
  CheckpointReader reader_;
  std::vector<int64_t> saved_index_;  // For each of the job's tensors.
};

}  // namespace offloadd

#endif  // CLIENT_JOB_CHECKPOINT_SOURCE_H_
