// The seam to the daemon: shared memory and a Unix socket, or a gRPC stream.
#ifndef CLIENT_TRANSPORT_TRANSPORT_H_
#define CLIENT_TRANSPORT_TRANSPORT_H_

#include <memory>

#include "client/device/device.h"
#include "client/transport/address.h"
#include "proto/checks.h"
#include "proto/clock.h"
#include "proto/handles.h"

namespace offloadd {

// How many buckets can be on their way at once.
inline constexpr int kBuffers = 4;

// Bytes of one extent's exchange buffer.
struct SlotRange {
  int extent = 0;
  int64_t offset = 0;
  int64_t bytes = 0;
};

// One thread at a time, but for Window and Cancel. A lost connection is kDataLoss, since the daemon
// frees the shard.
class Transport {
 public:
  virtual ~Transport() = default;

  // Returns the daemon's refusal as the status.
  virtual Status Call(const wire::Request& request, wire::Reply& reply) = 0;

  // Sends an Add, and makes the windows for it. A failure changes nothing.
  virtual Status Add(const wire::Request& add, int64_t largest_slice_bytes) = 0;
  virtual Status Retract() = 0;

  // Pinned host memory that stands for `slice` while the caller holds `buffer` (below kBuffers).
  virtual char* Window(const SlotRange& slice, int buffer) = 0;

  // Make the daemon's slots equal to a part of a window, and the other way round.
  virtual Status Upload(const SlotRange& range, const char* window) = 0;
  virtual Status Download(const SlotRange& range, char* window) = 0;

  // Ends the connection, and any call on it.
  virtual void Cancel() = 0;

  int64_t epoch() const { return epoch_; }

 protected:
  struct PinnedMapping {
    Mapping mapping;
    Owned pinning;  // Declared last, so that it goes first.
  };

  Status Open(const wire::Open& open);
  Status SendRetract();
  static Status StatusOf(const wire::Reply& reply);
  static Status Lost(const Address& address, const Status& cause);

 private:
  int64_t epoch_ = 0;
};

// Both open the shard. `device` pins their memory and outlives them.
StatusOr<std::unique_ptr<Transport>> ConnectLocal(const Address& address, const wire::Open& open,
                                                  Device& device, Seconds timeout);
StatusOr<std::unique_ptr<Transport>> ConnectRemote(const Address& address, const wire::Open& open,
                                                   Device& device, Seconds timeout);

}  // namespace offloadd

#endif  // CLIENT_TRANSPORT_TRANSPORT_H_
