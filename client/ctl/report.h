// The commands that ask daemons once.
#ifndef CLIENT_CTL_REPORT_H_
#define CLIENT_CTL_REPORT_H_

#include "client/ctl/command.h"
#include "client/ctl/daemon_group.h"
#include "client/ctl/output.h"

namespace offloadd {

Output ReportStatus(const DaemonGroup& daemons);
Output ReportJobs(const DaemonGroup& daemons);
StatusOr<Output> ReportInspection(const DaemonGroup& daemons, const Command& command);
StatusOr<Output> ReportDrop(const DaemonGroup& daemons, const Command& command);
StatusOr<Output> ReportExport(const Command& command);

std::string RankText(const v1::Job& job, const v1::Shard& shard);

// A sentence about the job's last skipped step, or nothing.
std::string LastSkipText(const v1::Job& job);

}  // namespace offloadd

#endif  // CLIENT_CTL_REPORT_H_
