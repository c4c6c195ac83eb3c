// Reading and writing whole tensors of the daemon's state, in pieces of bounded size.
#ifndef CLIENT_JOB_STATE_ACCESS_H_
#define CLIENT_JOB_STATE_ACCESS_H_

#include <cstdint>

#include "client/job/tensor_table.h"

namespace offloadd {

// Tensors have the caller's numbers, and `state` is one that the job's update rule has.
//
// It borrows what it is made from. One thread at a time. A refusal changes nothing, and any other
// failure ends the job.
class StateAccess {
 public:
  StateAccess(JobContext& context, RankExchange& exchange, const Distribution& distribution,
              Pipeline& pipeline, const TensorTable& tensors, EditTracker& edits)
      : context_(context),
        exchange_(exchange),
        group_(distribution.bucket_group()),
        pipeline_(pipeline),
        tensors_(tensors),
        plan_(tensors.plan()),
        edits_(edits) {}

  // offload_read and offload_write.
  Status Read(int64_t tensor, wire::State state, float* values);
  Status Write(int64_t tensor, wire::State state, const float* values);

 private:
  // Checks the arguments, and returns the plan's number for the tensor.
  StatusOr<int64_t> Find(int64_t tensor, const float* values) const;

  Status GatherPiece(const Piece& piece, wire::State state, float* to);
  Status ReadShare(const Piece& piece, wire::State state, char* to);

  JobContext& context_;
  RankExchange& exchange_;
  Collective& group_;  // The ranks that have a share of each piece.
  Pipeline& pipeline_;
  const TensorTable& tensors_;
  const Plan& plan_;
  EditTracker& edits_;
};

}  // namespace offloadd

#endif  // CLIENT_JOB_STATE_ACCESS_H_
