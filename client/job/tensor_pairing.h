#ifndef CLIENT_JOB_TENSOR_PAIRING_H_
#define CLIENT_JOB_TENSOR_PAIRING_H_

#include <span>

#include "client/runtime/plan.h"

namespace offloadd {

// For each of `ours`, the index of the saved tensor that is its own. They pair by name, or by alias
// if one side has only aliases for names. Refuses with the tensors that are missing, left over or
// different. `source` names the saved state. A checkpoint gives `steps`: its dtypes need not match,
// and it may have more tensors if they never stepped.
StatusOr<std::vector<int64_t>> MatchTensors(std::span<const TensorSpec> ours,
                                            std::span<const wire::Tensor> saved,
                                            const std::string& source,
                                            const std::vector<int64_t>* steps);

}  // namespace offloadd

#endif  // CLIENT_JOB_TENSOR_PAIRING_H_
