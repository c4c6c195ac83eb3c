#ifndef CLIENT_CTL_SIZING_H_
#define CLIENT_CTL_SIZING_H_

#include "client/ctl/command.h"
#include "client/ctl/output.h"

namespace offloadd {

// offloadctl plan. Its status is a failure if the job does not fit.
StatusOr<Output> ReportPlan(const Command& command);

}  // namespace offloadd

#endif  // CLIENT_CTL_SIZING_H_
