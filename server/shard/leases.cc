#include "server/shard/leases.h"

#include <algorithm>
#include <utility>

namespace offloadd {
namespace {

// A trainer waits for one bucket at a time, which is about this many blocks.
constexpr int64_t kBlocksPerTimeout = 64;

}  // namespace

StatusOr<std::shared_ptr<Leases::Lease>> Leases::Take(std::shared_ptr<const Layout> layout,
                                                      Holder holder) {
  const absl::MutexLock lock(&mutex_);
  int others = 0;
  for (const auto& lease : std::list(leases_)) {
    if (lease->holder_ == Holder::kExport) ++others;
    if (lease->holder_ == Holder::kTrainer && holder == Holder::kTrainer)
      EndLocked(*lease, "the trainer began another save");
  }
  if (holder == Holder::kExport && others == kMostExports) {
    return Error(absl::StatusCode::kResourceExhausted, "the job already has ", others, " readers");
  }
  auto lease = leases_.emplace_back(std::make_shared<Lease>());
  lease->layout_ = std::move(layout);
  lease->holder_ = holder;
  return lease;
}

StatusOr<std::shared_ptr<const Layout>> Leases::Advance(Lease& lease, int64_t blocks_read) {
  const absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(lease.end_);
  if (blocks_read > lease.blocks_read_) {
    lease.blocks_read_ = blocks_read;
    lease.progress_ = Clock::now();
    AllowReadBlocks();
  }
  return lease.layout_;
}

void Leases::End(Lease& lease, const std::string& why) {
  const absl::MutexLock lock(&mutex_);
  EndLocked(lease, why);
}

void Leases::EndAll(const std::string& why) {
  const absl::MutexLock lock(&mutex_);
  for (const auto& lease : std::list(leases_)) EndLocked(*lease, why);
}

void Leases::EndLocked(Lease& lease, const std::string& why) {
  lease.end_.Update(absl::CancelledError("the read was ended because " + why));
  lease.layout_.reset();
  leases_.remove_if([&](const auto& held) { return held.get() == &lease; });
  AllowReadBlocks();
}

std::shared_ptr<Work> Leases::StartChange(const Layout& layout, BlockLoop loop) {
  absl::ReleasableMutexLock lock(&mutex_);
  if (leases_.empty()) {
    lock.Release();
    return pool_.Start(WorkOf(layout, std::move(loop)));
  }
  change_blocks_.clear();
  for (const BlockLoop::Item& item : loop.items) change_blocks_.push_back(item.block);
  std::shared_ptr<Work> work = change_ = WorkOf(layout, std::move(loop));
  allowed_ = allowed_at_timer_start_ = 0;
  timer_start_ = Clock::now();
  AllowReadBlocks();
  return work;
}

void Leases::AllowReadBlocks() {
  if (!change_) return;
  int64_t slowest = INT64_MAX;
  for (const auto& lease : leases_) slowest = std::min(slowest, lease->blocks_read_);
  allowed_ = std::ranges::lower_bound(change_blocks_, slowest) - change_blocks_.begin();
  pool_.Allow(change_, allowed_);
  if (allowed_ == change_->count()) change_.reset();
  if (allowed_ >= allowed_at_timer_start_ + kBlocksPerTimeout) {
    allowed_at_timer_start_ = allowed_;
    timer_start_ = Clock::now();
  }
}

void Leases::EndStalled() {
  const absl::MutexLock lock(&mutex_);
  const Clock::time_point now = Clock::now();
  const bool late = now - timer_start_ > timeout_;
  for (const auto& lease : std::list(leases_)) {
    if (!change_ || lease->blocks_read_ > change_blocks_[allowed_]) continue;
    if (late || now - lease->progress_ > kStallTimeout) EndLocked(*lease, "it held up training");
  }
  if (late) timer_start_ = now;
}

}  // namespace offloadd
