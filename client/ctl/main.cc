#include <getopt.h>

#include <algorithm>
#include <iostream>

#include "absl/strings/str_join.h"
#include "client/ctl/report.h"
#include "client/transport/channel.h"
#include "proto/limits.h"
#include "proto/offloadd.grpc.pb.h"
#include "proto/socket.h"
#include "proto/text.h"

namespace offloadd {
namespace {

constexpr char kUsage[] = R"(usage: offloadctl [--address ADDRESS] COMMAND [--json]

  status                  the daemon's version, threads and memory
  jobs                    a line for each shard of each job
  inspect [JOB [TENSOR]]  a job's tensors, or the norms of one tensor's state.
                          JOB is an id or its start, and may be left out if there is one job

  --address ADDRESS       unix:PATH or HOST:PORT (default: OFFLOADD_ADDRESS, then the system's
                          daemon, then the one that your trainer started)
  --json                  print JSON
  --help, --version
)";

using Stub = v1::Offloadd::Stub;

// A trainer in another login session or batch job has an on-demand daemon of its own.
StatusOr<Address> FindDaemon(const std::string& text) {
  ASSIGN_OR_RETURN(Address address, Address::Resolve(text));
  if (!address.on_demand) return address;
  std::vector<std::string> live = OnDemandSockets();
  std::erase_if(
      live, [](const auto& s) { return !MessageSocket::Connect(DescriptorSocketPath(s)).ok(); });
  if (std::ranges::count(live, address.socket) > 0) return address;
  if (live.size() == 1) return Address{.socket = live[0]};
  if (live.empty()) {
    return absl::UnavailableError(
        "no daemon is running for this user: start a trainer, or give --address");
  }
  return Invalid("several daemons are running; give --address one of unix:",
                 absl::StrJoin(live, " unix:"));
}

class Daemon {
 public:
  Daemon(Address address, Channel channel)
      : address_(std::move(address)), channel_(std::move(channel)), stub_(channel_.channel) {}

  template <typename Request, typename Response>
  StatusOr<Response> Ask(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                      Response*),
                         const Request& request = {}) {
    grpc::ClientContext context;
    channel_.Authorize(context);
    context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(30));
    Response response;
    const grpc::Status status = (stub_.*method)(&context, request, &response);
    if (status.ok()) return response;
    return Error(static_cast<absl::StatusCode>(status.error_code()),
                 status.error_code() == grpc::UNAVAILABLE ? "no daemon answers at " : "",
                 address_.ToString(), ": ", status.error_message());
  }

 private:
  Address address_;
  Channel channel_;
  Stub stub_;
};

StatusOr<v1::InspectJobResponse> Inspect(Daemon& daemon, std::vector<std::string> words) {
  words.resize(3);
  ASSIGN_OR_RETURN(const auto list, daemon.Ask(&Stub::ListJobs));
  std::vector<std::string> ids;
  for (const v1::Job& job : list.jobs()) {
    if (job.id().starts_with(words[1])) ids.push_back(job.id());
  }
  if (ids.empty())
    return Error(absl::StatusCode::kNotFound, "no job matches ", Quoted(words[1]),
                 ": see offloadctl jobs");
  if (ids.size() > 1) return Invalid("name one of these jobs: ", absl::StrJoin(ids, " "));
  if (!IsUtf8(words[2])) return Invalid("a tensor's name is UTF-8");
  v1::InspectJobRequest request;
  request.set_id(ids[0]);
  request.set_tensor(words[2]);
  return daemon.Ask(&Stub::InspectJob, request);
}

Status Run(const std::vector<std::string>& words, const std::string& address_text, bool json) {
  const std::string command = words.empty() ? "" : words[0];
  if (command != "status" && command != "jobs" && command != "inspect") {
    return Invalid(words.empty() ? "no command" : "unknown command " + Quoted(command),
                   ": see offloadctl --help");
  }
  if (words.size() > (command == "inspect" ? 3 : 1))
    return Invalid("unexpected argument ", Quoted(words.back()));
  ASSIGN_OR_RETURN(const Address address, FindDaemon(address_text));
  ASSIGN_OR_RETURN(const Channel channel, Channel::Create(address));
  Daemon daemon(address, channel);
  const auto show = [json](const auto& answer) {
    if (answer.ok()) json ? PrintJson(*answer) : Print(*answer);
    return answer.status();
  };
  if (command == "status") return show(daemon.Ask(&Stub::GetStatus));
  if (command == "jobs") return show(daemon.Ask(&Stub::ListJobs));
  return show(Inspect(daemon, words));
}

}  // namespace
}  // namespace offloadd

int main(int argc, char** argv) {
  const option flags[] = {{"address", 1, nullptr, 'a'},
                          {"json", 0, nullptr, 'j'},
                          {"help", 0, nullptr, 'h'},
                          {"version", 0, nullptr, 'v'},
                          {}};
  std::string address;
  bool json = false;
  for (int flag = 0; (flag = getopt_long(argc, argv, "h", flags, nullptr)) != -1;) {
    switch (flag) {
      case 'a':
        address = optarg;
        break;
      case 'j':
        json = true;
        break;
      case 'h':
        std::cout << offloadd::kUsage;
        return 0;
      case 'v':
        std::cout << "offloadctl " << offloadd::kVersion << "\n";
        return 0;
      default:
        std::cerr << "offloadctl: see offloadctl --help\n";
        return 2;
    }
  }
  const absl::Status status = offloadd::Run({argv + optind, argv + argc}, address, json);
  if (status.ok()) return 0;
  std::cerr << "offloadctl: " << offloadd::Printable(std::string(status.message())) << "\n";
  return absl::IsInvalidArgument(status) ? 2 : 1;
}
