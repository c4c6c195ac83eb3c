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
constexpr int64_t kMostRivals = 16;
constexpr int64_t kLargestRange = int64_t{4} << 30;

}  // namespace

void Budget::Release::operator()(Budget* budget) const {
  const std::lock_guard lock(budget->mutex_);
  budget->granted_ -= bytes;
  budget->later_ -= later;
}

StatusOr<Budget::Grant> Budget::Admit(int64_t bytes, const std::string& what,
                                      absl::FunctionRef<Status()> allocate, int64_t later) {
  const auto refuse = [&](const Headroom& available, const auto&... why) {
    ++refusals_;
    return Error(absl::StatusCode::kResourceExhausted, what, " needs ", FormatBytes(bytes), " (",
                 bytes, " bytes) of host memory, but ", why..., available.bound,
                 "; jobs already hold ", FormatBytes(granted_));
  };
  int64_t outer = 0;
  {
    const std::lock_guard lock(mutex_);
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
      const std::lock_guard lock(mutex_);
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
  const std::lock_guard lock(mutex_);
  status = refuse(HostLocked(), "other processes have just taken what was available ");
  status.SetPayload(kTakenMeanwhile, absl::Cord());
  return status;
}

Budget::Grant Budget::Assume(int64_t bytes, int64_t later) {
  const std::lock_guard lock(mutex_);
  granted_ += bytes;
  later_ += later;
  return {this, Release{bytes, later}};
}

Status Budget::Touch(int64_t bytes, absl::FunctionRef<Status(int64_t, int64_t)> touch) {
  std::unique_lock lock(mutex_);
  const auto mine = untouched_.find(std::this_thread::get_id());
  if (mine == untouched_.end() || bytes <= kHugePageBytes) {
    lock.unlock();
    return touch(0, bytes);
  }
  for (int64_t offset = 0; offset < bytes;) {
    const int64_t spare = HostLocked().bytes;
    if (spare < 0) {
      Status status = SystemError(ENOMEM, "other processes have taken the memory");
      status.SetPayload(kTakenMeanwhile, absl::Cord());
      return status;
    }
    const int64_t part = std::min(spare / kMostRivals + mine->second / kMostRivals, kLargestRange);
    const int64_t count = std::min(RoundUp(part + 1, kHugePageBytes), bytes - offset);
    lock.unlock();
    RETURN_IF_ERROR(touch(offset, count));
    lock.lock();
    mine->second -= std::min(count, mine->second);
    offset += count;
  }
  return {};
}

Status Budget::AdmitAmongDaemons(absl::FunctionRef<Status()> admit) {
  Status status = admit();
  if (!status.GetPayload(kTakenMeanwhile)) return status;
  // Every user can lock this file, and nothing has to be created. Touch is safe without the lock.
  const UniqueFd turn(open("/proc/meminfo", O_RDONLY | O_CLOEXEC));
  LockFile(turn.get(), 30);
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
  const std::lock_guard lock(mutex_);
  return granted_;
}

int64_t Budget::promised() const {
  const std::lock_guard lock(mutex_);
  return later_;
}

Headroom Budget::Available() const {
  const std::lock_guard lock(mutex_);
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
