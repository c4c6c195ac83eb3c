#include "client/transport/transport.h"

#include "proto/text.h"

namespace offloadd {

Status Transport::Open(const wire::Open& open) {
  wire::Request request;
  wire::Reply reply;
  *request.mutable_open() = open;
  RETURN_IF_ERROR(Call(request, reply));
  epoch_ = reply.epoch();
  return {};
}

Status Transport::SendRetract() {
  wire::Request request;
  wire::Reply reply;
  request.mutable_retract();
  return Call(request, reply);
}

Status Transport::StatusOf(const wire::Reply& reply) {
  return {static_cast<absl::StatusCode>(reply.code()), reply.error()};
}

Status Transport::Lost(const Address& address, const Status& cause) {
  return Error(absl::StatusCode::kDataLoss, "lost the daemon at ", Printable(address.ToString()),
               " (", cause.message(), "), and with it this job's optimizer state");
}

}  // namespace offloadd
