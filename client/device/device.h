// The seam to where weights and gradients live: host memory or a CUDA device.
#ifndef CLIENT_DEVICE_DEVICE_H_
#define CLIENT_DEVICE_DEVICE_H_

#include <memory>
#include <optional>
#include <span>

#include "base/status.h"
#include "kernels/move.h"

namespace offloadd {

using Stream = void*;
using Event = void*;

// Owns memory, a stream, an event or a pinning. The work that uses it must be over before it goes.
using Owned = std::shared_ptr<void>;

// Thread-safe. Work on one stream runs in order, and calls that take a stream only queue it.
// After a failure of queued work, every later call may fail too.
class Device {
 public:
  virtual ~Device() = default;

  virtual StatusOr<Owned> Allocate(int64_t bytes) = 0;
  virtual StatusOr<Owned> NewStream() = 0;
  virtual StatusOr<Owned> NewEvent() = 0;

  // Lets copies to and from these whole pages overlap other work. If that is refused, it warns
  // once, and copies still work.
  virtual Owned Pin(void* host, int64_t bytes) = 0;

  // Refuses a pointer that this device's kernels cannot use.
  virtual Status CheckPointer(const void* pointer) = 0;

  // The NUMA node that is nearest, if one is known.
  virtual std::optional<int> NearestNode() = 0;

  // Whether Run may read host memory, which saves a copy.
  virtual bool IsHost() const { return false; }

  // Either end may be in host memory.
  virtual Status Copy(void* to, const void* from, int64_t bytes, Stream stream) = 0;
  virtual Status Zero(void* to, int64_t bytes, Stream stream) = 0;
  virtual Status Run(std::span<const Move> moves, DType from, DType to, Stream stream) = 0;

  // An event stands for the work queued before its latest Record, and at first for none. `what`
  // names that work, for error messages.
  virtual Status Record(Event event, Stream stream) = 0;
  virtual Status WaitOnStream(Stream stream, Event event, const char* what) = 0;
  virtual StatusOr<bool> IsDone(Event event, const char* what) = 0;
};

// Does each piece of work inside the call that queues it.
std::unique_ptr<Device> NewHostDevice();

StatusOr<std::unique_ptr<Device>> NewCudaDevice(int index, bool pins);

}  // namespace offloadd

#endif  // CLIENT_DEVICE_DEVICE_H_
