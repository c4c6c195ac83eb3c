// The public service's answers about tensors, each of one whole step.
#ifndef SERVER_TENSOR_INSPECTION_H_
#define SERVER_TENSOR_INSPECTION_H_

#include "server/inspection.h"

namespace offloadd {

Status InspectJob(const Registry& registry, const Caller& caller,
                  const v1::InspectJobRequest& request, Cancelled cancelled,
                  v1::InspectJobResponse& response);

// A copy of a slice, in pieces that are ready to send.
struct StateSlice {
  Budget::Grant grant;
  std::deque<v1::ReadStateResponse> pieces;
};
StatusOr<StateSlice> ReadState(const Registry& registry, const Caller& caller,
                               const v1::ReadStateRequest& request, Cancelled cancelled);

}  // namespace offloadd

#endif  // SERVER_TENSOR_INSPECTION_H_
