#include "server/shard/extent.h"

#include <fcntl.h>

#include <algorithm>

#include "proto/limits.h"

namespace offloadd {
namespace {

constexpr int64_t kBlock = StoreShape::kBlockElements;

Status Check(const wire::Add& add, const Layout& layout) {
  if (std::ssize(layout.tensors) + add.tensors_size() > kMaxTensors ||
      std::ssize(layout.segments) + add.segments_size() > kMaxSegments) {
    return Invalid("a shard may have ", kMaxTensors, " tensors in ", kMaxSegments, " segments");
  }
  if (add.exchange_bytes() < 0 || add.exchange_bytes() > kMaxElements * 4) {
    return Invalid("an exchange buffer cannot have ", add.exchange_bytes(), " bytes");
  }
  for (const wire::Tensor& tensor : add.tensors()) RETURN_IF_ERROR(CheckTensor(tensor).status());
  const int64_t first = std::ssize(layout.tensors);
  int64_t slots_end = 0;
  for (const wire::Segment& s : add.segments()) {
    if (s.tensor() < first || s.tensor() - first >= add.tensors_size()) {
      return Invalid("a segment names tensor ", s.tensor(), ", which is not being added");
    }
    const int index = static_cast<int>(s.tensor() - first);
    ASSIGN_OR_RETURN(
        const Selection selection,
        Selection::Of(add.tensors(index), std::span(s.ranges().data(), s.ranges_size())));
    if (s.offset() < 0 || s.count() <= 0 || s.count() > selection.size() - s.offset()) {
      return Invalid("a segment lies outside tensor ", s.tensor());
    }
    const int64_t element = SizeOf(static_cast<DType>(add.tensors(index).slot_dtype()));
    if (s.slot_offset() < slots_end || s.slot_offset() % element != 0 ||
        s.count() * element > add.exchange_bytes() - s.slot_offset()) {
      return Invalid("a slot of tensor ", s.tensor(), " is misplaced in the exchange buffer");
    }
    slots_end = s.slot_offset() + s.count() * element;
  }
  return {};
}

// It does so even though another process maps them.
void FreePages(const Region& region) {
  fallocate(region.fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, region.size());
}

// Names the most precise format that saves `missing` bytes on so many elements, if any does.
std::string FormatAdvice(const UpdateRule& rule, int64_t elements, int64_t missing) {
  for (const StateFormat format : {StateFormat::kBFloat16, StateFormat::kCompact}) {
    const int64_t saved = rule.schema.element_bytes() -
                          RuleOf(rule.algorithm, format, rule.averaged).schema.element_bytes();
    if (missing > 0 && saved * elements >= missing) {
      return absl::StrCat(". With state_format=\"", NameOf(format), "\" it would fit");
    }
  }
  return "";
}

Status WithAdvice(const Status& status, wire::Storage storage, const std::string& format_advice) {
  if (!absl::IsResourceExhausted(status) || storage != wire::STORAGE_RAM) return status;
  Status advised =
      Error(status.code(), status.message(), format_advice,
            ". To keep state on NVMe, give the daemon --nvme-dir (or set OFFLOADD_NVME_DIR) and "
            "the job storage=\"auto\"");
  status.ForEachPayload([&](auto type, const auto& payload) { advised.SetPayload(type, payload); });
  return advised;
}

}  // namespace

void Extent::Measure(const wire::Add& add) {
  for (const wire::Segment& segment : add.segments()) {
    parameters_ += segment.count();
    chunks_ += (elements_ + segment.count() - 1) / kBlock - elements_ / kBlock + 1;
    elements_ += RoundUp(segment.count(), StoreShape::kAlignment);
  }
  const int64_t blocks = StoreShape{kGradientSumSchema, elements_}.blocks();
  int64_t end = sizeof(ExtentRecord);
  const auto take = [&](int64_t count, int64_t size) {
    return std::exchange(end, end + count * size);
  };
  offsets_ = {take(blocks, sizeof(BlockRecord)),
              take(blocks, sizeof(BlockPlace)),
              take(blocks, sizeof(BlockPlace)),
              take(add.tensors_size(), sizeof(ByParity)),
              take(add.segments_size(), sizeof(SlotRecord)),
              take(chunks_, sizeof(ChunkRecord)),
              take(0, 0)};
}

// All but the stores. Each block is given room for its part in a BlockLoop too.
int64_t Extent::FixedBytes(const wire::Add& add) const {
  const auto heap = static_cast<int64_t>(add.SpaceUsedLong() + add.tensors_size() * sizeof(Tensor) +
                                         add.segments_size() * sizeof(Segment) +
                                         chunks_ * sizeof(Chunk) + elements_ / kBlock * 512);
  return heap + WholePages(add.exchange_bytes()) +
         WholePages(offsets_.add + static_cast<int64_t>(add.ByteSizeLong()));
}

Array::FileIndex Extent::FileIndexAt(int64_t offset) const {
  return {records_.At<BlockPlace>(offset), seed_ + offset + (uint64_t{1} << 40) * id()};
}

StatusOr<std::shared_ptr<Extent>> Extent::Create(const wire::Add& add, const Layout& layout,
                                                 bool accumulate, Placement placement,
                                                 Resources& resources) {
  RETURN_IF_ERROR(Check(add, layout));
  RETURN_IF_ERROR(resources.CheckDescriptors());
  auto extent = std::make_shared<Extent>();
  extent->seed_ = placement.seed;
  extent->Measure(add);
  int64_t bytes = extent->FixedBytes(add);
  // The sums come first for RAM, since every backward pass goes through them.
  const StoreShape shape = {placement.rule->schema, extent->elements_};
  const Split sums = Array::Place({kGradientSumSchema, shape.elements}, placement.storage,
                                  placement.room - bytes - Disk::BufferBytes(shape));
  if (accumulate) bytes += Array::MemoryBytes(sums);
  const Split state = Array::Place(shape, placement.storage, placement.room - bytes);
  auto grant = resources.budget.Admit(
      bytes + Array::MemoryBytes(state),
      absl::StrCat("the optimizer state of ", extent->parameters_, " parameters"),
      [&] { return extent->Allocate(add, state, accumulate ? &sums : nullptr, resources); });
  if (!grant.ok()) {
    constexpr int64_t kStepRecordBytes = 3 << 20;  // They are admitted next.
    const int64_t missing =
        bytes + Array::MemoryBytes(state) + kStepRecordBytes - resources.budget.Available().bytes;
    return WithAdvice(grant.status(), placement.storage,
                      FormatAdvice(*placement.rule, extent->elements_, missing));
  }
  extent->grant_ = *std::move(grant);
  return extent;
}

Status Extent::Allocate(const wire::Add& add, Split state, const Split* sums,
                        Resources& resources) {
  description_ = add;
  const auto described = static_cast<int>(add.ByteSizeLong());
  ASSIGN_OR_RETURN(records_,
                   KeptRegion::Create("offloadd-records", offsets_.add + described, resources));
  add.SerializeToArray(records_.At<char>(offsets_.add), described);
  ASSIGN_OR_RETURN(state_, Array::Create("offloadd-state", state,
                                         FileIndexAt(offsets_.state_places), resources));
  ASSIGN_OR_RETURN(exchange_,
                   KeptRegion::Create("offloadd-exchange", add.exchange_bytes(), resources));
  record() = {0, exchange_.id(), state_->record(), {}, offsets_.add, described};
  return sums == nullptr ? Status() : CreateSums(*sums, resources);
}

Status Extent::CreateSums(Split split, Resources& resources) {
  ASSIGN_OR_RETURN(
      sums_, Array::Create("offloadd-sum", split, FileIndexAt(offsets_.sum_places), resources));
  record().sums = sums_->record();
  return {};
}

Status Extent::AddSums(Placement& placement, Resources& resources) {
  RETURN_IF_ERROR(CheckDescriptorsFor(Claimant::kNewJob));
  const Split split =
      Array::Place({kGradientSumSchema, elements_}, placement.storage, placement.room);
  auto grant =
      resources.budget.Admit(Array::MemoryBytes(split), "summing gradients over backward passes",
                             [&] { return CreateSums(split, resources); });
  if (!grant.ok()) {
    const int64_t missing = Array::MemoryBytes(split) - resources.budget.Available().bytes;
    return WithAdvice(grant.status(), placement.storage,
                      FormatAdvice(*placement.rule, elements_, missing));
  }
  sums_grant_ = *std::move(grant);
  placement.room -= Array::MemoryBytes(split);
  return {};
}

void Extent::DropSums() {
  sums_.reset();
  sums_grant_.reset();
}

StatusOr<std::shared_ptr<Extent>> Extent::Recover(int64_t id, const ShardRecord& shard,
                                                  const wire::Open& open, Resources& resources) {
  auto extent = std::make_shared<Extent>();
  Extent& e = *extent;
  e.seed_ = open.job_id();
  ASSIGN_OR_RETURN(e.records_, KeptRegion::Recover(id, resources));
  const ExtentRecord& record = e.record();
  if (!e.description_.ParseFromArray(e.records_.At<char>(record.add_offset),
                                     static_cast<int>(record.add_bytes))) {
    return absl::DataLossError("its records are damaged");
  }
  e.Measure(e.description_);
  ASSIGN_OR_RETURN(e.exchange_, KeptRegion::Recover(record.exchange_id, resources));
  ASSIGN_OR_RETURN(e.state_, Array::Recover({RuleOf(open).schema, e.elements_}, record.state,
                                            e.FileIndexAt(e.offsets_.state_places), resources));
  int64_t bytes = e.FixedBytes(e.description_) + Array::MemoryBytes(e.state_->split());
  if (shard.layout_version < 4) e.record().spare_id = 0;
  if (record.spare_id != 0) {
    ASSIGN_OR_RETURN(e.spare_, SpareMemory::Recover(record.spare_id, e.spare_size(), resources));
  }
  if (shard.accumulating != 0) {
    ASSIGN_OR_RETURN(e.sums_, Array::Recover({kGradientSumSchema, e.elements_}, record.sums,
                                             e.FileIndexAt(e.offsets_.sum_places), resources));
    bytes += Array::MemoryBytes(e.sums_->split());
  }
  e.grant_ = resources.budget.Assume(bytes);
  return extent;
}

Status Extent::AddSpare(Resources& resources) {
  ASSIGN_OR_RETURN(spare_, SpareMemory::Create(spare_size(), resources));
  Publish(record().spare_id, spare_->id());
  return {};
}

void Extent::DropSpare() {
  if (!spare_) return;
  Publish(record().spare_id, 0);
  FreePages(spare_->slots());
  spare_.reset();
}

Status Extent::RenewExchange(Resources& resources) {
  FreePages(exchange_);
  ASSIGN_OR_RETURN(auto fresh,
                   KeptRegion::Create("offloadd-exchange", exchange_.size(), resources));
  Publish(record().exchange_id, fresh.id());
  exchange_ = std::move(fresh);
  return {};
}

int64_t Extent::disk_bytes() const {
  return state_->split().disk().bytes() + (sums_ ? sums_->split().disk().bytes() : 0);
}

void Extent::Append(const std::shared_ptr<Extent>& extent, Layout& layout) {
  const Region& records = extent->records_;
  const Offsets& offsets = extent->offsets_;
  extent->number_ = std::ssize(layout.extents);
  extent->wide_parameters_ = 0;
  layout.extents.push_back(extent);
  auto* steps = records.At<ByParity>(offsets.steps);
  for (const wire::Tensor& tensor : extent->description_.tensors()) {
    layout.tensors.push_back({&tensor, *steps++});
    layout.groups = std::max<int64_t>(layout.groups, tensor.group() + 1);
  }
  auto* slot_record = records.At<SlotRecord>(offsets.slots);
  auto* chunk_record = records.At<ChunkRecord>(offsets.chunks);
  int64_t start = 0;
  for (const wire::Segment& s : extent->description_.segments()) {
    const int64_t first_chunk = std::ssize(layout.chunks);
    for (int64_t at = start; at < start + s.count(); at = RoundUp(at + 1, kBlock)) {
      if (at % kBlock == 0) {
        layout.blocks.push_back({extent.get(), at / kBlock, layout.parameters,
                                 std::ssize(layout.chunks), 0,
                                 records.At<BlockRecord>(offsets.blocks) + at / kBlock});
      }
      const int64_t count = std::min(RoundUp(at + 1, kBlock), start + s.count()) - at;
      layout.chunks.push_back({std::ssize(layout.segments), at - start, count,
                               std::ssize(layout.blocks) - 1, at % kBlock, chunk_record++});
      layout.blocks.back().end_chunk = std::ssize(layout.chunks);
      layout.parameters += count;
    }
    const auto dtype = static_cast<DType>(layout.tensors[s.tensor()].description->slot_dtype());
    if (dtype == DType::kFloat32) extent->wide_parameters_ += s.count();
    layout.segments.push_back({extent.get(), &s, s.tensor(), dtype, s.offset(), s.count(),
                               s.slot_offset(), start, first_chunk, std::ssize(layout.chunks),
                               slot_record++});
    start += RoundUp(s.count(), StoreShape::kAlignment);
  }
}

}  // namespace offloadd
