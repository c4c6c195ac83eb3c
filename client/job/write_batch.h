// Writing this rank's share of tensors to the daemon's state.
#ifndef CLIENT_JOB_WRITE_BATCH_H_
#define CLIENT_JOB_WRITE_BATCH_H_

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "client/runtime/job_context.h"
#include "client/runtime/plan.h"

namespace offloadd {

// Consecutive elements of this rank's share of a tensor, few enough for one write.
struct WriteRange {
  int64_t segment;
  int64_t offset;   // In the segment.
  int64_t element;  // In the tensor, or in the part of a presharded one.
  int64_t count;
};

// Stops at the first failure of `visit`.
Status ForEachWriteRange(const Plan& plan, int64_t tensor,
                         absl::FunctionRef<Status(const WriteRange&)> visit);

// Gathers writes into requests of bounded size. With many small tensors that saves round trips, and
// on NVMe it saves rewriting a block for each.
//
// It borrows the context. One thread at a time. What has not been flushed when it goes is dropped.
// After a failure any part of what was added may have been written.
class WriteBatch {
 public:
  explicit WriteBatch(JobContext& context) : context_(context) {}

  // Returns where the caller must put the range's values, before its next call. With `merge` the
  // daemon keeps each value that already rounds to the one given.
  StatusOr<char*> Add(const WriteRange& range, wire::State state, DType dtype, bool merge = false);

  // Sets a tensor's master from its weights, as the work stream sees them.
  Status AddWeights(const Plan& plan, int64_t tensor, bool merge);

  Status Flush();

  // How many values the merges that were flushed have changed.
  int64_t replaced() const { return replaced_; }

 private:
  JobContext& context_;
  wire::Request request_;
  int64_t bytes_ = 0;
  int64_t replaced_ = 0;
};

}  // namespace offloadd

#endif  // CLIENT_JOB_WRITE_BATCH_H_
