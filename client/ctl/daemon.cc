#include "client/ctl/daemon.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/socket.h"
#include "base/text.h"
#include "proto/limits.h"

namespace offloadd {
namespace {

constexpr int64_t kMostPrinted = 1 << 22;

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

std::unique_ptr<grpc::ClientContext> DaemonClient::Context(Seconds timeout) const {
  auto context = std::make_unique<grpc::ClientContext>();
  channel_.Authorize(*context);
  context->set_deadline(std::chrono::system_clock::now() +
                        duration_cast<std::chrono::milliseconds>(timeout));
  return context;
}

Status DaemonClient::Explain(const grpc::Status& status) const {
  const auto code = static_cast<absl::StatusCode>(status.error_code());
  if (status.error_code() == grpc::UNAVAILABLE) {
    return Error(code, "no daemon answers at ", address_.ToString(), " (", status.error_message(),
                 address_.socket.empty() ? "): check its --listen, and OFFLOADD_TLS_CA"
                                         : "): check that it runs, and its --socket-mode");
  }
  return Error(code, address_.ToString(), ": ",
               status.error_code() == grpc::UNIMPLEMENTED
                   ? "the daemon is too old for this: upgrade it"
                   : status.error_message());
}

Status DaemonClient::ReadState(const v1::ReadStateRequest& request,
                               std::vector<v1::ReadStateResponse>& pieces) const {
  const auto context = Context(kReadTimeout);
  Stub stub(channel_.channel);
  const auto stream = stub.ReadState(context.get(), request);
  int64_t values = 0;
  for (v1::ReadStateResponse piece; values <= kMostPrinted && stream->Read(&piece);) {
    values += piece.values_size();
    pieces.push_back(std::move(piece));
  }
  if (values > kMostPrinted) {
    context->TryCancel();
    (void)stream->Finish();
    return Invalid("a slice prints up to ", kMostPrinted, " values: give BEGIN:END, or use export");
  }
  return Explain(stream->Finish());
}

}  // namespace offloadd
