// Turns the C API's structs into the pipeline's own, and checks them.
#ifndef CLIENT_CAPI_C_STRUCTS_H_
#define CLIENT_CAPI_C_STRUCTS_H_

#include "client/job/job.h"
#include "offload.h"

namespace offloadd {

// A job that is not open yet.
StatusOr<std::unique_ptr<Job>> MakeJob(const offload_options* options);

GivenTensors ParseTensors(const offload_tensor* tensors, int64_t count,
                          const Distribution& distribution);
GivenStep ParseStep(const offload_step_options* options);

// `to` may be null. What WriteSettings writes points into `job` and `groups`.
Status WriteSettings(Job& job, std::vector<offload_group>& groups, offload_step_options* to);
Status CheckResult(const offload_step_result* to);
void WriteResult(offload_step_result result, offload_step_result* to);

}  // namespace offloadd

#endif  // CLIENT_CAPI_C_STRUCTS_H_
