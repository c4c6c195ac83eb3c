// The public service's figures for a job's tensors, all of one whole step.
#ifndef SERVER_INSPECT_TENSOR_INSPECTION_H_
#define SERVER_INSPECT_TENSOR_INSPECTION_H_

#include "proto/offloadd.pb.h"
#include "server/shard/registry.h"

namespace offloadd {

Status InspectJob(const Registry& registry, const Caller& caller,
                  const v1::InspectJobRequest& request, Cancelled cancelled,
                  v1::InspectJobResponse& response);

}  // namespace offloadd

#endif  // SERVER_INSPECT_TENSOR_INSPECTION_H_
