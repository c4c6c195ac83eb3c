// Whether saved state fits a job, and which saved tensor belongs to which of the job's.
#ifndef CLIENT_JOB_TENSOR_PAIRING_H_
#define CLIENT_JOB_TENSOR_PAIRING_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "client/runtime/plan.h"

namespace offloadd {

// For each of `ours`, the index of the saved tensor that is its own. They pair by name, or by alias
// if one side has only aliases for names. Refuses with the tensors that are missing, left over or
// different. `source` names the saved state. A checkpoint gives `steps`: its dtypes may differ,
// and it may have more tensors if they never stepped.
StatusOr<std::vector<int64_t>> PairWithSavedTensors(std::span<const TensorSpec> ours,
                                                    std::span<const wire::Tensor> saved,
                                                    const std::string& source,
                                                    const std::vector<int64_t>* steps);

// Refuses state that another update rule has made. `saved` is that rule's number, which a later
// release may have given.
Status CheckSameRule(const UpdateRule& ours, int64_t saved, const std::string& source);

// The same for a live job, whose format and average must be ours too.
Status CheckSameState(const UpdateRule& ours, const wire::Open& made, const std::string& source);

// Its name, and how it keeps its state unless that is the default.
std::string DescriptionOf(const UpdateRule& rule);

}  // namespace offloadd

#endif  // CLIENT_JOB_TENSOR_PAIRING_H_
