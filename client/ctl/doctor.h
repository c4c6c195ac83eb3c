#ifndef CLIENT_CTL_DOCTOR_H_
#define CLIENT_CTL_DOCTOR_H_

#include "client/ctl/command.h"
#include "client/ctl/output.h"

namespace offloadd {

// Its status is a failure if a check has failed. Warnings are not.
Output ReportDoctor(const Command& command);

}  // namespace offloadd

#endif  // CLIENT_CTL_DOCTOR_H_
