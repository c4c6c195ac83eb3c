// offloadctl's side of the public service.
#ifndef CLIENT_CTL_DAEMON_H_
#define CLIENT_CTL_DAEMON_H_

#include "base/clock.h"
#include "client/transport/channel.h"
#include "proto/offloadd.grpc.pb.h"

namespace offloadd {

// For calls that read state, which may be on NVMe.
inline constexpr Seconds kReadTimeout(1800);

// Thread-safe, and copies share one channel. A call that fails leaves it usable.
class DaemonClient {
 public:
  using Stub = v1::Offloadd::Stub;

  // With no address it also finds the daemon of a trainer in another login session or batch job.
  static StatusOr<DaemonClient> Find(const std::string& address);

  const Address& address() const { return address_; }

  template <typename Request, typename Response>
  StatusOr<Response> Ask(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                      Response*),
                         const Request& request = {}, Seconds timeout = Seconds(30)) const {
    Response response;
    RETURN_IF_ERROR(
        Explain((Stub(channel_.channel).*method)(Context(timeout).get(), request, &response)));
    return response;
  }

  Status ReadState(const v1::ReadStateRequest& request,
                   std::vector<v1::ReadStateResponse>& pieces) const;

 private:
  std::unique_ptr<grpc::ClientContext> Context(Seconds timeout) const;
  Status Explain(const grpc::Status& status) const;

  Address address_;
  Channel channel_;
};

}  // namespace offloadd

#endif  // CLIENT_CTL_DAEMON_H_
