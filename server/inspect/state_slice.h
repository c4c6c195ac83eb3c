// The public service's reads of a tensor's values, all of one whole step.
#ifndef SERVER_INSPECT_STATE_SLICE_H_
#define SERVER_INSPECT_STATE_SLICE_H_

#include <deque>

#include "proto/offloadd.pb.h"
#include "server/shard/registry.h"

namespace offloadd {

// A copy of a slice, in pieces that are ready to send.
struct StateSlice {
  Budget::Grant grant;
  std::deque<v1::ReadStateResponse> pieces;
};
StatusOr<StateSlice> ReadState(const Registry& registry, const Caller& caller,
                               const v1::ReadStateRequest& request, Cancelled cancelled);

}  // namespace offloadd

#endif  // SERVER_INSPECT_STATE_SLICE_H_
