// Reading and writing whole tensors of the daemon's state, in pieces of bounded size.
#ifndef CLIENT_STATE_ACCESS_H_
#define CLIENT_STATE_ACCESS_H_

#include "client/council.h"
#include "client/plan.h"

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
  // disagree; returns at how many elements that was.
  StatusOr<int64_t> TakeWeights(int64_t tensor, bool merge);

 private:
  // Fills `to` with `bytes` of the tensor, starting at `element`.
  using Source = absl::FunctionRef<Status(char* to, int64_t element, int64_t bytes)>;
  StatusOr<int64_t> WriteFrom(int64_t tensor, wire::State state, DType dtype, bool merge,
                              Source source);

  Rig& rig_;
  Council& council_;
  const Plan& plan_;
};

}  // namespace offloadd

#endif  // CLIENT_STATE_ACCESS_H_
