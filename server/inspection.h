// The answers of the public gRPC service.
#ifndef SERVER_INSPECTION_H_
#define SERVER_INSPECTION_H_

#include "proto/offloadd.pb.h"
#include "server/registry.h"

namespace offloadd {

v1::GetStatusResponse GetStatus(const Registry& registry);
v1::ListJobsResponse ListJobs(const Registry& registry, const Caller& caller);
Status InspectJob(const Registry& registry, const Caller& caller,
                  const v1::InspectJobRequest& request, v1::InspectJobResponse& response);

}  // namespace offloadd

#endif  // SERVER_INSPECTION_H_
