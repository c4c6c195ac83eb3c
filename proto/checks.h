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

// Refuses betas whose moments the rule's format cannot hold.
Status CheckBetas(const wire::Prepare& prepare, const UpdateRule& rule);

inline bool NamesKnownRule(const wire::Open& open) {
  return IsAlgorithm(open.algorithm()) && IsStateFormat(open.state_format());
}

// `open` has passed NamesKnownRule.
inline const UpdateRule& RuleOf(const wire::Open& open) {
  return RuleOf(static_cast<Algorithm>(open.algorithm()),
                static_cast<StateFormat>(open.state_format()), open.averaged());
}

// Between the wire's numbers and indexes into `rule.states`. The first gives -1 for no such state.
int IndexOfState(const UpdateRule& rule, int64_t state);
wire::State StateAt(const UpdateRule& rule, int index);

Status CheckJobName(const std::string& name);

}  // namespace offloadd

#endif  // PROTO_CHECKS_H_
