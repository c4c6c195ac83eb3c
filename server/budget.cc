#include "server/budget.h"

#include <algorithm>

#include "proto/text.h"

namespace offloadd {

void Budget::Release::operator()(Budget* budget) const {
  const std::lock_guard lock(budget->mutex_);
  budget->granted_ -= bytes;
}

StatusOr<Budget::Grant> Budget::Admit(int64_t bytes, const std::string& what,
                                      absl::FunctionRef<Status()> allocate) {
  {
    const std::lock_guard lock(mutex_);
    const Headroom available = AvailableLocked();
    if (bytes > available.bytes) {
      ++refusals_;
      return Error(absl::StatusCode::kResourceExhausted, what, " needs ", FormatBytes(bytes), " (",
                   bytes, " bytes) of host memory, but ", FormatBytes(available.bytes), " (",
                   available.bytes, " bytes) is available ", available.bound,
                   "; jobs already hold ", FormatBytes(granted_));
    }
    granted_ += bytes;
    untouched_ += bytes;
  }
  Grant grant(this, Release{bytes});
  Status status;
  try {
    status = allocate();
  } catch (const std::bad_alloc&) {
    status = SystemError(ENOMEM, what);
  }
  {
    const std::lock_guard lock(mutex_);
    untouched_ -= bytes;
  }
  RETURN_IF_ERROR(status);
  return grant;
}

Budget::Grant Budget::Assume(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  granted_ += bytes;
  return {this, Release{bytes}};
}

int64_t Budget::granted() const {
  const std::lock_guard lock(mutex_);
  return granted_;
}

Headroom Budget::Available() const {
  const std::lock_guard lock(mutex_);
  return AvailableLocked();
}

Headroom Budget::AvailableLocked() const {
  Headroom room = headroom_();
  // Page tables take 1/512 of what is mapped, in the daemon and again in the trainer.
  room.bytes -= room.bytes / 256 + untouched_ + kDaemonOwnBytes;
  if (limit_ > 0 && limit_ - kDaemonOwnBytes - granted_ < room.bytes) {
    room = {limit_ - kDaemonOwnBytes - granted_, "under --memory-limit " + FormatBytes(limit_)};
  }
  room.bytes = std::max<int64_t>(room.bytes, 0);
  return room;
}

}  // namespace offloadd
