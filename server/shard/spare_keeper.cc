#include "server/shard/spare_keeper.h"

namespace offloadd {
namespace {

constexpr std::chrono::seconds kTimeForOthers(5);

// Optional memory is taken only if as much again stays free, and this too. It is given back when
// less than a quarter of it is free.
constexpr int64_t kLeftForOthers = 64 << 20;

}  // namespace

void SpareKeeper::Recover() {
  Count();
  is_lent_ = has_any() && extents_.has_sums();
}

void SpareKeeper::Count() {
  memory_bytes_ = optional_bytes_ = 0;
  for (const auto& extent : extents_.layout().extents) {
    const SpareMemory* spare = extent->spare();
    if (spare == nullptr) continue;
    memory_bytes_ += spare->memory_bytes();
    if (spare->record().required == 0) optional_bytes_ += spare->memory_bytes();
  }
}

Status SpareKeeper::Take(bool required) {
  Status status;
  for (const auto& extent : extents_.layout().extents) {
    if (!status.ok() || !extent->SuitsEarlyUpdate()) continue;
    if (extent->spare() == nullptr) status = extent->AddSpare(root_.resources());
    if (status.ok()) Publish(extent->spare()->record().required, required ? 1 : 0);
  }
  Count();
  return status;
}

Status SpareKeeper::Expect(const wire::Expect& expect, wire::Reply& reply) {
  const Layout& layout = extents_.layout();
  if (expect.required()) {
    RETURN_IF_ERROR(Take(true));
  } else {
    int64_t missing = 0;
    for (const auto& extent : layout.extents) {
      if (extent->spare() == nullptr && extent->SuitsEarlyUpdate())
        missing += extent->spare_size().bytes();
    }
    const int64_t free =
        missing == 0 && optional_bytes_ == 0 ? 0 : root_.resources().budget.Available().bytes;
    if (Clock::now() < wanted_until_ || free < optional_bytes_ / 4) {
      if (!is_lent_) Drop(false);
    } else if (missing > 0 && free >= 2 * missing + optional_bytes_ + kLeftForOthers) {
      Take(false).IgnoreError();
    }
  }
  is_lent_ |= expect.borrows_spares() && has_any() && extents_.has_sums();
  reply.set_lends_spares(is_lent_);
  for (const auto& extent : layout.extents) {
    reply.add_spares(extent->spare() == nullptr ? 0 : extent->spare()->record().token);
  }
  if (has_any()) forecaster_.Expect(expect);
  return {};
}

StatusOr<int> SpareKeeper::Share(const wire::ShareSpare& share) const {
  const auto& extents = extents_.layout().extents;
  // Without sums the slots hold committed gradients, which no trainer may touch.
  if (!is_lent_ || share.extent() < 0 || share.extent() >= std::ssize(extents) ||
      extents[share.extent()]->spare() == nullptr) {
    return OutOfOrder("that extent has no spare slots to lend");
  }
  return extents[share.extent()]->spare()->slots().fd();
}

void SpareKeeper::Settle() {
  if (!has_any()) return;
  forecaster_.DropAll();
  lagging_.CatchUpAll();
  lagging_.MoveAllBack();
}

void SpareKeeper::Drop(bool required_too) {
  if ((required_too ? memory_bytes_ : optional_bytes_) == 0) return;
  Settle();
  for (const auto& extent : extents_.layout().extents) {
    if (extent->spare() != nullptr && (required_too || extent->spare()->record().required == 0))
      extent->DropSpare();
  }
  Count();
}

SpareKeeper::GivenBack SpareKeeper::GiveBack() {
  wanted_until_ = Clock::now() + kTimeForOthers;
  if (optional_bytes_ == 0) return GivenBack::kNothing;
  if (is_lent_) return GivenBack::kLater;
  Drop(false);
  return GivenBack::kMemory;
}

void SpareKeeper::DropAll() {
  is_lent_ = false;
  Drop(true);
}

}  // namespace offloadd
