// Checks that the library makes before it starts a collective, and the daemon makes again.
#ifndef PROTO_CHECKS_H_
#define PROTO_CHECKS_H_

#include "base/status.h"
#include "proto/session.pb.h"

namespace offloadd {

namespace wire = v1::session;

// Returns the number of elements.
StatusOr<int64_t> CheckTensor(const wire::Tensor& tensor);

// `groups` is how many groups the tensors refer to.
Status CheckPrepare(const wire::Prepare& prepare, int64_t groups);

// In the order of wire::Algorithm.
inline constexpr const char* kAlgorithmNames[] = {"Adam", "SGD", "Adagrad", "Lion"};

// How many of wire::State an algorithm has, the master included.
inline int StatesOf(wire::Algorithm algorithm) { return algorithm == wire::ALGORITHM_ADAM ? 3 : 2; }

Status CheckJobName(const std::string& name);

}  // namespace offloadd

#endif  // PROTO_CHECKS_H_
