#include "server/runtime/budget.h"

#include <fcntl.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/cord.h"
#include "base/text.h"
#include "server/runtime/process_limits.h"
#include "storage/io/files.h"

namespace offloadd {
namespace {

// The payload that marks a failure in Touch.
constexpr char kTakenMeanwhile[] = "offloadd/taken-meanwhile";

// This many daemons can each touch one range at the same moment.
constexpr int64_t kMostDaemons = 16;
constexpr int64_t kLargestRange = int64_t{4} << 30;

}  // namespace

void Budget::Release::operator()(Budget* budget) const {
  const absl::MutexLock lock(&budget->mutex_);
  budget->granted_ -= bytes;
  budget->later_ -= later;
}

StatusOr<Budget::Grant> Budget::Admit(int64_t bytes, const std::string& what,
                                      absl::FunctionRef<Status()> allocate, int64_t later) {
  const auto refuse = [&](const Headroom& available,
                          const auto&... why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    ++refusals_;
    return Error(absl::StatusCode::kResourceExhausted, what, " needs ", FormatBytes(bytes), " (",
                 bytes, " bytes) of host memory, but ", why..., available.bound,
                 "; jobs already hold ", FormatBytes(granted_));
  };
  int64_t outer = 0;
  {
    const absl::MutexLock lock(&mutex_);
    if (const Headroom room = AvailableLocked(); bytes > room.bytes) {
      return refuse(room, FormatBytes(room.bytes), " (", room.bytes, " bytes) is available ");
    }
    int64_t& untouched = untouched_[std::this_thread::get_id()];
    outer = std::exchange(untouched, untouched + bytes - later);
    granted_ += bytes;
    later_ += later;
  }
  Grant grant(this, Release{bytes, later});
  Status status;
  {
    const absl::Cleanup end = [&] {
      const absl::MutexLock lock(&mutex_);
      untouched_[std::this_thread::get_id()] = outer;
      if (outer == 0) untouched_.erase(std::this_thread::get_id());
    };
    try {
      status = allocate();
    } catch (const std::bad_alloc&) {
      status = SystemError(ENOMEM, what);
    }
  }
  if (status.ok()) return grant;
  if (!status.GetPayload(kTakenMeanwhile)) return status;
  grant.reset();
  const absl::MutexLock lock(&mutex_);
  status = refuse(HostLocked(), "other processes have just taken what was available ");
  status.SetPayload(kTakenMeanwhile, absl::Cord());
  return status;
}

Budget::Grant Budget::Assume(int64_t bytes, int64_t later) {
  const absl::MutexLock lock(&mutex_);
  granted_ += bytes;
  later_ += later;
  return {this, Release{bytes, later}};
}

bool Budget::CallerIsAdmitting() const {
  const absl::MutexLock lock(&mutex_);
  return untouched_.contains(std::this_thread::get_id());
}

StatusOr<int64_t> Budget::NextRangeBytes() const {
  const absl::MutexLock lock(&mutex_);
  const int64_t left = HostLocked().bytes;
  if (left < 0) {
    Status status = SystemError(ENOMEM, "other processes have taken the memory");
    status.SetPayload(kTakenMeanwhile, absl::Cord());
    return status;
  }
  const int64_t mine = untouched_.at(std::this_thread::get_id());
  const int64_t part = std::min(left / kMostDaemons + mine / kMostDaemons, kLargestRange);
  return RoundUp(part + 1, kHugePageBytes);
}

Status Budget::Touch(int64_t bytes, absl::FunctionRef<Status(int64_t, int64_t)> touch) {
  if (bytes <= kHugePageBytes || !CallerIsAdmitting()) return touch(0, bytes);
  for (int64_t offset = 0; offset < bytes;) {
    ASSIGN_OR_RETURN(const int64_t range, NextRangeBytes());
    const int64_t count = std::min(range, bytes - offset);
    RETURN_IF_ERROR(touch(offset, count));
    offset += count;
    const absl::MutexLock lock(&mutex_);
    int64_t& mine = untouched_.at(std::this_thread::get_id());
    mine -= std::min(count, mine);
  }
  return {};
}

Status Budget::AdmitAmongDaemons(absl::FunctionRef<Status()> admit) {
  Status status = admit();
  if (!status.GetPayload(kTakenMeanwhile)) return status;
  // Every user can lock this file, and nothing has to be created. Touch is safe without the lock.
  const UniqueFd lock(open("/proc/meminfo", O_RDONLY | O_CLOEXEC));
  LockFile(lock.get(), 30);
  return admit();
}

void Budget::Merge(Grant& into, Grant more) {
  if (into) {
    more.get_deleter().bytes += into.get_deleter().bytes;
    more.get_deleter().later += into.get_deleter().later;
    [[maybe_unused]] const Budget* same = into.release();
  }
  into = std::move(more);
}

int64_t Budget::granted() const {
  const absl::MutexLock lock(&mutex_);
  return granted_;
}

int64_t Budget::promised() const {
  const absl::MutexLock lock(&mutex_);
  return later_;
}

Headroom Budget::Available() const {
  const absl::MutexLock lock(&mutex_);
  return AvailableLocked();
}

int64_t Budget::UntouchedLocked() const {
  int64_t bytes = later_;
  for (const auto& [thread, untouched] : untouched_) bytes += untouched;
  return bytes;
}

Headroom Budget::HostLocked() const {
  Headroom room = headroom_();
  // Page tables take 1/512 of what is mapped, in the daemon and again in the trainer.
  room.bytes -= room.bytes / 256 + UntouchedLocked() + kDaemonOwnBytes;
  return room;
}

Headroom Budget::AvailableLocked() const {
  Headroom room = HostLocked();
  if (limit_ > 0 && limit_ - kDaemonOwnBytes - granted_ < room.bytes) {
    room = {limit_ - kDaemonOwnBytes - granted_, "under --memory-limit " + FormatBytes(limit_)};
  }
  Headroom mappable = AddressSpaceHeadroom();
  mappable.bytes -= UntouchedLocked();
  if (mappable.bytes < room.bytes) room = std::move(mappable);
  room.bytes = std::max<int64_t>(room.bytes, 0);
  return room;
}

}  // namespace offloadd
