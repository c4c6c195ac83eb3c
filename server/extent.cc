#include "server/extent.h"

#include <algorithm>

#include "proto/limits.h"

namespace offloadd {
namespace {

int64_t ChunksIn(int64_t elements) {
  return RoundUp(elements, Chunk::kElements) / Chunk::kElements;
}

int64_t RecordBytes(const wire::Add& add, int64_t chunks) {
  return static_cast<int64_t>(add.tensors_size() * sizeof(StepCount) +
                              add.segments_size() * sizeof(SlotRecord) +
                              chunks * sizeof(ChunkRecord));
}

Status Check(const wire::Add& add, const Layout& layout) {
  if (std::ssize(layout.tensors) + add.tensors_size() > kMaxTensors ||
      std::ssize(layout.segments) + add.segments_size() > kMaxSegments) {
    return Invalid("a shard may have ", kMaxTensors, " tensors in ", kMaxSegments, " segments");
  }
  if (add.exchange_bytes() < 0 || add.exchange_bytes() > kMaxElements * 4) {
    return Invalid("an exchange buffer cannot have ", add.exchange_bytes(), " bytes");
  }
  std::vector<int64_t> sizes;
  for (const wire::Tensor& tensor : add.tensors()) {
    ASSIGN_OR_RETURN(const int64_t size, CheckTensor(tensor));
    sizes.push_back(size);
  }
  const int64_t first = std::ssize(layout.tensors);
  int64_t slots_end = 0;
  for (const wire::Segment& s : add.segments()) {
    if (s.tensor() < first || s.tensor() - first >= add.tensors_size()) {
      return Invalid("a segment names tensor ", s.tensor(), ", which is not being added");
    }
    const int index = static_cast<int>(s.tensor() - first);
    if (s.offset() < 0 || s.count() <= 0 || s.count() > sizes[index] - s.offset()) {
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

}  // namespace

StatusOr<Region> AllocateRegion(const char* name, int64_t bytes, Pool& pool) {
  constexpr int64_t kPiece = 8 << 20;
  ASSIGN_OR_RETURN(Region region, Region::Create(name, bytes));
  RETURN_IF_ERROR(pool.Run(RoundUp(region.size(), kPiece) / kPiece, [&](int64_t i, int) {
    return region.Populate(i * kPiece, std::min(kPiece, region.size() - i * kPiece));
  }));
  return region;
}

StatusOr<std::unique_ptr<Extent>> Extent::Create(const wire::Add& add, bool accumulate,
                                                 Resources resources, Layout& layout) {
  RETURN_IF_ERROR(Check(add, layout));
  auto extent = std::make_unique<Extent>();
  int64_t parameters = 0;
  int64_t chunks = 0;
  for (const wire::Segment& segment : add.segments()) {
    parameters += segment.count();
    extent->elements_ += RoundUp(segment.count(), ChunkRange::kAlignment);
    chunks += ChunksIn(segment.count());
  }
  const auto heap =
      static_cast<int64_t>(add.SpaceUsedLong() + add.tensors_size() * sizeof(Tensor) +
                           add.segments_size() * sizeof(Segment) + chunks * sizeof(Chunk));
  const int64_t bytes =
      RamStoreBytes(extent->elements_) + WholePages(add.exchange_bytes()) + heap +
      WholePages(RecordBytes(add, chunks) + static_cast<int64_t>(add.ByteSizeLong())) +
      (accumulate ? extent->accumulator_bytes() : 0);
  ASSIGN_OR_RETURN(extent->grant_,
                   resources.budget.Admit(
                       bytes, absl::StrCat("the optimizer state of ", parameters, " parameters"),
                       [&] { return extent->Allocate(add, chunks, accumulate, resources.pool); }));
  extent->AppendTo(layout);
  return extent;
}

Status Extent::Allocate(const wire::Add& add, int64_t chunks, bool accumulate, Pool& pool) {
  description_ = add;
  ASSIGN_OR_RETURN(Region state, AllocateRegion("offloadd-state", RamStoreBytes(elements_), pool));
  store_ = NewRamStore(std::move(state), elements_);
  ASSIGN_OR_RETURN(exchange_, AllocateRegion("offloadd-exchange", add.exchange_bytes(), pool));
  if (accumulate) {
    ASSIGN_OR_RETURN(accumulator_, AllocateRegion("offloadd-sum", accumulator_bytes(), pool));
  }
  const int64_t fixed = RecordBytes(add, chunks);
  const auto described = static_cast<int>(add.ByteSizeLong());
  ASSIGN_OR_RETURN(records_, AllocateRegion("offloadd-records", fixed + described, pool));
  add.SerializeToArray(records_.At<char>(fixed), described);
  return {};
}

void Extent::RemoveFrom(Layout& layout) const {
  layout.tensors.resize(layout.tensors.size() - description_.tensors_size());
  layout.segments.resize(layout.segments.size() - description_.segments_size());
  layout.chunks.resize(layout.segments.empty() ? 0 : layout.segments.back().end_chunk);
}

void Extent::AppendTo(Layout& layout) {
  auto* steps = records_.At<StepCount>(0);
  for (const wire::Tensor& tensor : description_.tensors()) {
    layout.tensors.push_back({&tensor, *steps++});
  }
  auto* slot_record = reinterpret_cast<SlotRecord*>(steps);
  auto* chunk_record = reinterpret_cast<ChunkRecord*>(slot_record + description_.segments_size());
  int64_t store_offset = 0;
  for (const wire::Segment& s : description_.segments()) {
    const int64_t first_chunk = std::ssize(layout.chunks);
    for (int64_t at = 0; at < s.count(); at += Chunk::kElements) {
      layout.chunks.push_back({std::ssize(layout.segments), at,
                               std::min(Chunk::kElements, s.count() - at), chunk_record++});
    }
    const auto dtype = static_cast<DType>(layout.tensors[s.tensor()].description->slot_dtype());
    layout.segments.push_back({this, s.tensor(), dtype, s.count(),
                               exchange_.At<char>(s.slot_offset()), store_offset, first_chunk,
                               std::ssize(layout.chunks), slot_record++});
    store_offset += RoundUp(s.count(), ChunkRange::kAlignment);
  }
}

}  // namespace offloadd
