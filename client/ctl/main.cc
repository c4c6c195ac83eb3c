#include <iostream>

#include "base/text.h"
#include "client/ctl/doctor.h"
#include "client/ctl/report.h"
#include "client/ctl/sizing.h"
#include "client/ctl/top.h"

namespace offloadd {
namespace {

StatusOr<Output> Answer(const Command& command) {
  if (command.name == "export") return ReportExport(command);
  if (command.name == "plan") return ReportPlan(command);
  if (command.name == "doctor") return ReportDoctor(command);
  ASSIGN_OR_RETURN(const DaemonGroup daemons, DaemonGroup::Find(command.addresses));
  if (command.name == "status") return ReportStatus(daemons);
  if (command.name == "jobs") return ReportJobs(daemons);
  if (command.name == "top") return Top(daemons, command);
  if (command.name == "drop") return ReportDrop(daemons, command);
  return ReportInspection(daemons, command);
}

Status RunCommand(int argc, char** argv) try {
  ASSIGN_OR_RETURN(const Command command, Command::Parse(argc, argv));
  ASSIGN_OR_RETURN(const Output output,
                   command.print.empty() ? Answer(command) : Output{command.print});
  std::cout << (command.Has("json") && !output.json.is_null() ? Dump(output.json, 2) : output.text)
            << std::flush;
  return std::cout ? output.status : absl::UnknownError("cannot write the output");
} catch (const std::exception& error) {
  return absl::InternalError(error.what());
}

}  // namespace
}  // namespace offloadd

int main(int argc, char** argv) {
  const absl::Status status = offloadd::RunCommand(argc, argv);
  if (status.ok()) return 0;
  std::cerr << "offloadctl: " << offloadd::Printable(std::string(status.message())) << "\n";
  return absl::IsInvalidArgument(status) ? 2 : 1;
}
