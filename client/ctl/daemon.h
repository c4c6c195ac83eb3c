// offloadctl's side of the public service.
#ifndef CLIENT_CTL_DAEMON_H_
#define CLIENT_CTL_DAEMON_H_

#include "client/transport/channel.h"
#include "proto/offloadd.grpc.pb.h"

namespace offloadd {

class DaemonClient {
 public:
  using Stub = v1::Offloadd::Stub;

  // With no address it also finds the daemon of a trainer in another login session or batch job.
  static StatusOr<DaemonClient> Find(const std::string& address);

  const Address& address() const { return address_; }

  template <typename Request, typename Response>
  StatusOr<Response> Ask(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                      Response*),
                         const Request& request = {}) {
    grpc::ClientContext context;
    channel_.Authorize(context);
    context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(30));
    Response response;
    const grpc::Status status = (Stub(channel_.channel).*method)(&context, request, &response);
    if (status.ok()) return response;
    return Error(static_cast<absl::StatusCode>(status.error_code()),
                 status.error_code() == grpc::UNAVAILABLE ? "no daemon answers at " : "",
                 address_.ToString(), ": ", status.error_message());
  }

  // The one job that has `word` for its name or its id, or else at the start of its id.
  StatusOr<v1::Job> FindJob(const std::string& word);

 private:
  Address address_;
  Channel channel_;
};

}  // namespace offloadd

#endif  // CLIENT_CTL_DAEMON_H_
