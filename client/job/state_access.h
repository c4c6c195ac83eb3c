// Reading and writing whole tensors of the daemon's state, in pieces of bounded size.
#ifndef CLIENT_JOB_STATE_ACCESS_H_
#define CLIENT_JOB_STATE_ACCESS_H_

#include "client/consensus/rank_exchange.h"
#include "client/job/write_batch.h"
#include "client/runtime/plan.h"

namespace offloadd {

// No weights may be on their way back.
class StateAccess {
 public:
  StateAccess(Rig& rig, Council& council, const Plan& plan)
      : rig_(rig), council_(council), plan_(plan) {}

  // Collective.
  Status Read(int64_t tensor, wire::State state, float* values);

  // These write this rank's share only.
  Status Write(int64_t tensor, wire::State state, const float* values);

  // Sets the master from the weights, as the work stream sees them. With `merge`, only where they
  // disagree.
  Status TakeWeights(int64_t tensor, bool merge, WriteBatch& batch);

  // Cuts this rank's share of a tensor into runs that fit a batch. `element` counts in the tensor,
  // or in the part of a presharded one.
  using Runner =
      absl::FunctionRef<Status(int64_t segment, int64_t offset, int64_t element, int64_t count)>;
  Status ForEachRun(int64_t tensor, Runner run) const;

 private:
  Status ReadShare(const Piece& piece, wire::State state, char* to);

  Rig& rig_;
  Council& council_;
  const Plan& plan_;
};

}  // namespace offloadd

#endif  // CLIENT_JOB_STATE_ACCESS_H_
