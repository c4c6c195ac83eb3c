#include "server/shard/extent_list.h"

#include <utility>

#include "proto/limits.h"

namespace offloadd {
namespace {

// Apart from `number`.
bool LaidOutAlike(const wire::Add& ours, wire::Add theirs) {
  theirs.set_number(ours.number());
  return theirs.SerializeAsString() == ours.SerializeAsString();
}

}  // namespace

Status ExtentList::Recover() {
  while (const int64_t id = LinkAfter(size())) {
    ASSIGN_OR_RETURN(const auto extent,
                     Extent::Recover(id, root_.record(), root_.identity(), root_.resources()));
    Extent::Append(extent, *layout_);
  }
  CountBytes();
  return {};
}

// The field that names the extent after the first `count`.
int64_t& ExtentList::LinkAfter(int64_t count) const {
  return count == 0 ? root_.record().first_extent_id
                    : layout_->extents[count - 1]->record().next_id;
}

void ExtentList::CountBytes() {
  memory_bytes_ = disk_bytes_ = 0;
  for (const auto& extent : layout_->extents) {
    memory_bytes_ += extent->memory_bytes();
    disk_bytes_ += extent->disk_bytes();
  }
}

std::shared_ptr<const Layout> ExtentList::ShareLayout() {
  layout_is_shared_ = true;
  return layout_;
}

Placement ExtentList::PlacementFor(RamShare share) const {
  const wire::Open& open = root_.identity();
  const Resources& resources = root_.resources();
  const bool only_ram = resources.disk.folder().empty() && open.storage() == wire::STORAGE_AUTO;
  // What is kept back is for the trainers, and for what the job asks for later.
  const int64_t left = resources.budget.Available().bytes + share.returning_bytes;
  const int64_t room = left / 5 * 4 / share.sharers - (16 << 20);
  return {only_ram ? wire::STORAGE_RAM : open.storage(), room, open.job_id(), &root_.rule()};
}

StatusOr<int> ExtentList::Add(const wire::Add& add, RamShare share) {
  if (add.number() >= 1 && add.number() <= size()) {
    const Extent& extent = *layout_->extents[add.number() - 1];
    if (LaidOutAlike(extent.description(), add)) return extent.exchange().fd();
    return Invalid(
        "the job was made with other parts of the tensors on this rank, or by another library. To "
        "change the mesh or the placements, go through a checkpoint");
  }
  if (add.number() != 0 && add.number() != size() + 1) return Invalid("an extent is missing");
  if (size() == kMaxExtents) {
    return Invalid("tensors may be added to a job ", kMaxExtents, " times");
  }
  ASSIGN_OR_RETURN(const auto extent, Extent::Create(add, layout(), has_sums(), PlacementFor(share),
                                                     root_.resources()));
  RETURN_IF_ERROR(log_.MakeRoomForSteps(layout(), add));
  // Again, now that it has its descriptors, since others may have been admitted meanwhile.
  RETURN_IF_ERROR(CheckDescriptorsFor(Claimant::kNewJob));
  log_.CancelPrepare();
  Publish(LinkAfter(size()), extent->id());
  if (std::exchange(layout_is_shared_, false)) layout_ = std::make_shared<Layout>(layout());
  Extent::Append(extent, *layout_);
  CountBytes();
  return extent->exchange().fd();
}

Status ExtentList::Retract(const wire::Retract& retract, int64_t needed) {
  if (retract.number() == size() + 1) return {};
  if (size() == needed || (retract.number() != 0 && retract.number() != size())) {
    return absl::FailedPreconditionError("there is no new extent to take back");
  }
  Truncate(size() - 1);
  return {};
}

void ExtentList::Truncate(int64_t count) {
  if (count == size()) return;
  auto kept = std::make_shared<Layout>();
  for (int64_t e = 0; e < count; ++e) Extent::Append(layout_->extents[e], *kept);
  log_.CancelPrepare();
  Publish(LinkAfter(count), 0);
  layout_ = std::move(kept);
  layout_is_shared_ = false;
  CountBytes();
}

Status ExtentList::AddSums(RamShare share) {
  if (has_sums()) return {};
  Placement placement = PlacementFor(share);
  Status status;
  for (const auto& extent : layout_->extents) {
    if (status.ok()) status = extent->AddSums(placement, root_.resources());
  }
  if (!status.ok()) {
    for (const auto& extent : layout_->extents) extent->DropSums();
    return status;
  }
  // Recovery ignores the extents' sums until this store, so they all count at once.
  Publish(root_.record().accumulating, 1);
  CountBytes();
  return {};
}

Status ExtentList::RenewExchangeBuffers() {
  for (const auto& extent : layout_->extents) {
    RETURN_IF_ERROR(extent->RenewExchange(root_.resources()));
  }
  return {};
}

StatusOr<char*> ExtentList::ExchangeRange(int64_t extent, int64_t offset, int64_t bytes) const {
  if (extent < 0 || extent >= size() || offset < 0 || bytes < 0 || bytes > kMaxPieceBytes ||
      offset > layout_->extents[extent]->exchange().size() - bytes) {
    return Invalid("the range lies outside the exchange buffer, or is too long");
  }
  return layout_->extents[extent]->exchange().At<char>(offset);
}

Status ExtentList::Put(const wire::Put& put) {
  ASSIGN_OR_RETURN(char* to, ExchangeRange(put.extent(), put.offset(), std::ssize(put.data())));
  put.data().copy(to, put.data().size());
  return {};
}

Status ExtentList::Get(const wire::Get& get, wire::Reply& reply) const {
  ASSIGN_OR_RETURN(const char* from, ExchangeRange(get.extent(), get.offset(), get.size()));
  reply.mutable_data()->assign(from, get.size());
  return {};
}

}  // namespace offloadd
