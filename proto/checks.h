// Checks that the library makes before it starts a collective, and the daemon makes again.
#ifndef PROTO_CHECKS_H_
#define PROTO_CHECKS_H_

#include "base/status.h"
#include "kernels/update_rules.h"
#include "proto/session.pb.h"

namespace offloadd {

namespace wire = v1::session;

// Returns the number of elements.
StatusOr<int64_t> CheckTensor(const wire::Tensor& tensor);

// `groups` is how many groups the tensors refer to.
Status CheckPrepare(const wire::Prepare& prepare, int64_t groups);

// `algorithm` has passed IsAlgorithm.
inline const UpdateRule& RuleOf(wire::Algorithm algorithm) {
  return RuleOf(static_cast<Algorithm>(algorithm));
}

Status CheckJobName(const std::string& name);

}  // namespace offloadd

#endif  // PROTO_CHECKS_H_
