// The seam to the daemon: shared memory and a Unix socket, or a gRPC stream.
#ifndef CLIENT_TRANSPORT_TRANSPORT_H_
#define CLIENT_TRANSPORT_TRANSPORT_H_

#include <memory>

#include "client/device/device.h"
#include "client/transport/reconnecting_session.h"

namespace offloadd {

// How many buckets can be on their way at once.
inline constexpr int kBuffers = 4;

// Bytes of one extent's exchange buffer.
struct SlotRange {
  int extent = 0;
  int64_t offset = 0;
  int64_t bytes = 0;
};

// It owns its session and its windows. One thread at a time, but for the windows. It fails as its
// session does.
class Transport {
 public:
  explicit Transport(std::unique_ptr<ReconnectingSession> session) : session_(std::move(session)) {}
  virtual ~Transport() = default;

  ReconnectingSession& session() const { return *session_; }
  int64_t epoch() const { return session_->open_reply().epoch(); }

  // Returns the daemon's refusal as the status.
  virtual Status Call(const wire::Request& request, wire::Reply& reply) = 0;

  // Sends an Add, and makes the windows for it. A failure changes nothing.
  virtual Status Add(const wire::Request& add, int64_t largest_slice_bytes) = 0;
  virtual Status Retract(int64_t number) = 0;

  // Pinned host memory that stands for `slice` while the caller holds `buffer` (below kBuffers).
  virtual char* Window(const SlotRange& slice, int buffer) = 0;

  // Make the daemon's slots equal to a part of a window, and the other way round. An upload is
  // made with the next Call, and until then its window must stay as it is.
  virtual Status Upload(const SlotRange& range, const char* window) = 0;
  virtual Status Download(const SlotRange& range, char* window) = 0;

  // If so, a window stays valid after its buffer has gone to another bucket.
  virtual bool WindowsAreSlots() const = 0;

  // Maps the spare slots that the reply to an Expect lends, and unmaps those that are gone. It does
  // without any that it cannot map.
  virtual Status FollowSpares(const wire::Reply& reply) = 0;

  // The spare slots of `slice`, or null if they are not mapped.
  virtual char* SpareWindow(const SlotRange& slice) = 0;

 protected:
  struct PinnedMapping {
    Mapping mapping;
    Owned pinning;  // Declared last, so that it goes first.
  };

  Status SendRetract(int64_t number) {
    wire::Request request;
    wire::Reply reply;
    request.mutable_retract()->set_number(number);
    const Status status = Call(request, reply);
    // An extent that was attached to has state, and stays.
    return absl::IsFailedPrecondition(status) ? Status() : status;
  }

 private:
  const std::unique_ptr<ReconnectingSession> session_;
};

// `device` pins their memory and outlives them.
std::unique_ptr<Transport> NewLocalTransport(std::unique_ptr<ReconnectingSession> session,
                                             Device& device);
std::unique_ptr<Transport> NewRemoteTransport(std::unique_ptr<ReconnectingSession> session,
                                              Device& device);

StatusOr<std::unique_ptr<Transport>> Connect(const Address& address, const wire::Open& open,
                                             Device& device, WaitLimit wait_limit);

}  // namespace offloadd

#endif  // CLIENT_TRANSPORT_TRANSPORT_H_
