#include "client/ctl/daemon.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "proto/limits.h"
#include "proto/socket.h"
#include "proto/text.h"

namespace offloadd {
namespace {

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

}  // namespace

StatusOr<DaemonClient> DaemonClient::Find(const std::string& address) {
  DaemonClient client;
  ASSIGN_OR_RETURN(client.address_, FindDaemon(address));
  ASSIGN_OR_RETURN(client.channel_, Channel::Create(client.address_));
  return client;
}

StatusOr<v1::Job> DaemonClient::FindJob(const std::string& word) {
  ASSIGN_OR_RETURN(const auto list, Ask(&Stub::ListJobs));
  std::vector<v1::Job> jobs;
  for (const v1::Job& job : list.jobs()) {
    if (job.id() == word) return job;
    if (!word.empty() && job.name() == word) jobs.push_back(job);
  }
  if (jobs.empty()) {
    std::ranges::copy_if(list.jobs(), std::back_inserter(jobs),
                         [&](const v1::Job& job) { return job.id().starts_with(word); });
  }
  if (jobs.size() == 1) return jobs[0];
  if (jobs.empty()) {
    return Error(absl::StatusCode::kNotFound, "no job matches ", Quoted(word),
                 ": see offloadctl jobs");
  }
  return Invalid(
      "name one of these jobs: ",
      absl::StrJoin(jobs, " ", [](std::string* out, const auto& job) { *out += job.id(); }));
}

}  // namespace offloadd
