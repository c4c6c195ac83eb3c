#ifndef CLIENT_JOB_WRITE_BATCH_H_
#define CLIENT_JOB_WRITE_BATCH_H_

#include "client/runtime/job_context.h"
#include "proto/limits.h"

namespace offloadd {

// Gathers writes to the daemon's state into requests of bounded size. With many small tensors that
// saves round trips, and on NVMe it saves rewriting a block for each.
class WriteBatch {
 public:
  static constexpr int64_t kMostElements = kMaxPieceBytes / 4;  // In one Add.

  explicit WriteBatch(Rig& rig) : rig_(rig) {}

  // Returns where the caller must put `count` values, before its next call.
  StatusOr<char*> Add(int64_t segment, wire::State state, int64_t offset, int64_t count,
                      DType dtype, bool merge) {
    const int64_t bytes = count * SizeOf(dtype);
    wire::Writes& writes = *request_.mutable_writes();
    if (bytes_ + bytes > kMaxBatchBytes || writes.writes_size() == kMaxBatchWrites) {
      RETURN_IF_ERROR(Flush());
    }
    bytes_ += bytes;
    wire::Write& write = *writes.add_writes();
    write.set_segment(segment);
    write.set_state(state);
    write.set_offset(offset);
    write.set_dtype(static_cast<int>(dtype));
    write.set_merge(merge);
    write.mutable_data()->resize(bytes);
    return write.mutable_data()->data();
  }

  Status Flush() {
    if (std::exchange(bytes_, 0) == 0) return {};
    ASSIGN_OR_RETURN(const wire::Reply reply, rig_.Call(request_));
    replaced_ += reply.replaced();
    // Clearing keeps the buffers, which is quick, but thousands of them must not all grow.
    auto& writes = *request_.mutable_writes()->mutable_writes();
    if (writes.size() > 16) writes.DeleteSubrange(16, writes.size() - 16);
    writes.Clear();
    return {};
  }

  // How many values the merges that were flushed have changed.
  int64_t replaced() const { return replaced_; }

 private:
  Rig& rig_;
  wire::Request request_;
  int64_t bytes_ = 0;
  int64_t replaced_ = 0;
};

}  // namespace offloadd

#endif  // CLIENT_JOB_WRITE_BATCH_H_
