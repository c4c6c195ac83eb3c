// The seam to the other ranks of a group: none, NCCL, or the caller's callbacks.
#ifndef CLIENT_COLLECTIVE_COLLECTIVE_H_
#define CLIENT_COLLECTIVE_COLLECTIVE_H_

#include <memory>

#include "client/device/device.h"
#include "client/transport/wait_limit.h"
#include "offload.h"

namespace offloadd {

// Used only from inside the trainer's calls, so that every rank issues in the same order. Buffers
// are size() equal parts of device memory. It borrows the caller's communicator or callbacks. A
// failure is kAborted, and only Abort may follow it.
class Collective {
 public:
  Collective(int rank, int size) : rank_(rank), size_(size) {}
  virtual ~Collective() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  virtual Status ReduceScatter(void* buffer, int64_t part_elements, DType dtype, Stream stream) = 0;
  virtual Status AllGather(void* buffer, int64_t part_bytes, Stream stream) = 0;

  // Reports a failure of work that was queued earlier, and which may now never finish.
  virtual Status Poll() { return {}; }

  // Ends queued work. No call may follow.
  virtual void Abort() {}

 private:
  const int rank_, size_;
};

// For a collective that reported no failure, and yet left this rank's part of the buffer as it was.
inline Status NothingArrived(int rank) {
  return Error(absl::StatusCode::kAborted, "a collective brought nothing from rank ", rank,
               ": that rank has died, or its connection has failed");
}

std::unique_ptr<Collective> NewOneRank();
StatusOr<std::unique_ptr<Collective>> NewCallbacks(const offload_collective& callbacks);
StatusOr<std::unique_ptr<Collective>> NewNccl(void* communicator, WaitLimit wait_limit);

}  // namespace offloadd

#endif  // CLIENT_COLLECTIVE_COLLECTIVE_H_
