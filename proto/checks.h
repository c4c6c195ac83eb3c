// Checks that the library makes before it starts a collective, and the daemon makes again.
#ifndef PROTO_CHECKS_H_
#define PROTO_CHECKS_H_

#include "proto/session.pb.h"
#include "proto/status.h"

namespace offloadd {

namespace wire = v1::session;

// Returns the number of elements.
StatusOr<int64_t> CheckTensor(const wire::Tensor& tensor);

// `groups` is how many groups the tensors refer to.
Status CheckPrepare(const wire::Prepare& prepare, int64_t groups);

Status CheckJobName(const std::string& name);

}  // namespace offloadd

#endif  // PROTO_CHECKS_H_
