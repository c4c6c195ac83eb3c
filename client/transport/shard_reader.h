#ifndef CLIENT_TRANSPORT_SHARD_READER_H_
#define CLIENT_TRANSPORT_SHARD_READER_H_

#include "client/transport/reconnecting_session.h"

namespace offloadd {

// Reads one whole step of a shard under a lease, while training goes on. The next update trails it,
// so it must keep going. One thread at a time.
class ShardReader {
 public:
  // `which` has the job's id, the ranks and, from the shard's own trainer, the epoch.
  static StatusOr<ShardReader> Open(const Address& address, wire::Open which, WaitLimit wait_limit);
  static StatusOr<ShardReader> Open(const Address& address, wire::Open which, Seconds timeout) {
    return Open(address, std::move(which), WaitLimit{timeout});
  }

  const wire::ShardProgress& progress() const { return progress_; }

  // The extents as one, with a step count for each tensor.
  Status Describe(wire::Add& all, std::vector<int64_t>& steps);

  // Both give the next values in the order of the segments. They last until the next call, and are
  // empty at the end. The first gives the master, or the average, as fp32. The second gives each of
  // the rule's planes in turn, as it is stored.
  StatusOr<std::string_view> NextWeights(bool average);
  StatusOr<std::string_view> NextPlanes(const UpdateRule& rule);

 private:
  Status Call(const wire::Request& request);
  StatusOr<std::string_view> Next(wire::Request request, int64_t element_bytes);

  std::unique_ptr<ReconnectingSession> session_;
  wire::ShardProgress progress_;
  wire::Reply reply_;
  Mapping window_;
  int64_t position_ = 0;
};

}  // namespace offloadd

#endif  // CLIENT_TRANSPORT_SHARD_READER_H_
