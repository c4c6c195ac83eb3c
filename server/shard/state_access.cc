// The access to a shard's state and slots, outside its steps.
#include <algorithm>

#include "kernels/gradient.h"
#include "kernels/move.h"
#include "server/shard/shard.h"

namespace offloadd {

StatusOr<char*> Shard::ExchangeRange(int64_t extent, int64_t offset, int64_t size) const {
  const auto& extents = layout().extents;
  if (extent < 0 || extent >= std::ssize(extents) || offset < 0 || size < 0 ||
      size > kMaxPieceBytes || offset > extents[extent]->exchange().size() - size) {
    return Invalid("the range lies outside the exchange buffer, or is too long");
  }
  return extents[extent]->exchange().At<char>(offset);
}

Status Shard::Put(const wire::Put& put) {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  ASSIGN_OR_RETURN(char* to, ExchangeRange(put.extent(), put.offset(), std::ssize(put.data())));
  put.data().copy(to, put.data().size());
  return {};
}

Status Shard::Get(const wire::Get& get, wire::Reply& reply) {
  ASSIGN_OR_RETURN(const char* from, ExchangeRange(get.extent(), get.offset(), get.size()));
  reply.mutable_data()->assign(from, get.size());
  return {};
}

Status Shard::CheckRange(const Range& r) const {
  if (r.segment < 0 || r.segment >= std::ssize(layout().segments) || r.state < wire::STATE_MASTER ||
      r.state >= wire::STATE_MASTER + states() || r.offset < 0 || r.count < 0 ||
      r.offset > layout().segments[r.segment].count - r.count) {
    return Invalid("no such state, segment or range");
  }
  return {};
}

// Each block is loaded once, however many of the ranges lie in it.
Status Shard::Visit(std::span<const Range> ranges, Sweep::Use use, Visitor visit) {
  constexpr int64_t kBlock = StoreShape::kBlockElements;
  struct Part {
    int64_t block, at;
    size_t count, range;
    int64_t done;
  };
  std::vector<Part> parts;
  for (size_t r = 0; r < ranges.size(); ++r) {
    const Segment& segment = layout().segments[ranges[r].segment];
    for (int64_t done = 0; done < ranges[r].count;) {
      const int64_t at = segment.store_offset + ranges[r].offset + done;
      const int64_t chunk = segment.first_chunk + at / kBlock - segment.store_offset / kBlock;
      const int64_t count = std::min(kBlock - at % kBlock, ranges[r].count - done);
      parts.push_back(
          {layout().chunks[chunk].block, at % kBlock, static_cast<size_t>(count), r, done});
      done += count;
    }
  }
  std::ranges::stable_sort(parts, {}, &Part::block);
  Sweep sweep;
  std::vector<size_t> starts;
  for (size_t p = 0; p < parts.size(); ++p) {
    if (p > 0 && parts[p].block == parts[p - 1].block) continue;
    sweep.stops.push_back({parts[p].block, use});
    starts.push_back(p);
  }
  starts.push_back(parts.size());
  sweep.work = [&](int64_t stop, const Block& /*block*/, const Pages& pages) {
    for (size_t p = starts[stop]; p < starts[stop + 1]; ++p) {
      const Part& part = parts[p];
      float* plane = pages.state.plane(ranges[part.range].state - wire::STATE_MASTER);
      visit(part.range, {plane + part.at, part.count}, part.done);
    }
  };
  if (use == Sweep::Use::kRead) return Run(std::move(sweep));
  return leases_->StartChange(layout(), std::move(sweep))->AwaitAll();
}

Status Shard::Read(const wire::Read& read, wire::Reply& reply) {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  const Range range = {read.segment(), read.state(), read.offset(), read.count()};
  RETURN_IF_ERROR(CheckRange(range));
  if (read.count() > kMaxPieceBytes / 4) return Invalid("the range is too long for one read");
  reply.mutable_data()->resize(read.count() * 4);
  char* to = reply.mutable_data()->data();
  return Visit({&range, 1}, Sweep::Use::kRead, [&](size_t, std::span<float> values, int64_t done) {
    memcpy(to + done * 4, values.data(), values.size_bytes());
  });
}

Status Shard::Write(std::span<const wire::Write* const> writes, wire::Reply& reply) {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  std::vector<Range> ranges;
  int64_t total = 0;
  bool overwrites = false;
  for (const wire::Write* write : writes) {
    const int64_t size = SizeOf(static_cast<DType>(write->dtype()));
    const int64_t bytes = std::ssize(write->data());
    total += bytes;
    if (!IsDType(write->dtype()) || bytes % size != 0 || total > kMaxBatchBytes ||
        std::ssize(writes) > kMaxBatchWrites) {
      return Invalid("a write needs a known dtype and whole elements, and must not be too long");
    }
    ranges.push_back({write->segment(), write->state(), write->offset(), bytes / size});
    RETURN_IF_ERROR(CheckRange(ranges.back()));
    overwrites |= !write->merge() && layout().segments[write->segment()].extent->number() <
                                         record().used_extents[now()];
  }
  NoteLoadWrites();
  if (overwrites) Publish(record().overwritten, record().sequence + 1);
  if (!writes.empty() && writes[0]->merge()) Publish(record().merged, record().sequence + 1);
  Publish(record().writes, record().writes + 1);
  std::atomic<int64_t> replaced = 0;
  RETURN_IF_ERROR(
      Visit(ranges, Sweep::Use::kChange, [&](size_t range, std::span<float> values, int64_t done) {
        const auto dtype = static_cast<DType>(writes[range]->dtype());
        const char* from = writes[range]->data().data() + done * SizeOf(dtype);
        if (writes[range]->merge()) {
          replaced += MergeWeights(from, dtype, std::ssize(values), values.data());
        } else {
          WidenAll(from, dtype, std::ssize(values), values.data());
        }
      }));
  reply.set_replaced(replaced);
  return {};
}

Status Shard::Count(const wire::Count& count, wire::Reply& reply) {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  if (count.tensor() < -1 || count.tensor() >= std::ssize(layout().tensors)) {
    return Invalid("there is no tensor ", count.tensor());
  }
  if (count.steps() < 0 || count.steps() > kMaxSteps) {
    return Invalid("a step count cannot be ", count.steps());
  }
  int64_t* steps = count.tensor() < 0 ? record().steps : layout().tensors[count.tensor()].steps;
  if (count.set()) {
    NoteLoadWrites();
    Publish(steps[now()], count.steps());
  }
  reply.set_steps(steps[now()]);
  if (count.tensor() < 0) UpdateSummary();
  return {};
}

Status Shard::Describe(const wire::Describe& describe, wire::Reply& reply) {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  return DescribeExtent(
      layout(), describe.extent(),
      [&](int64_t tensor) { return layout().tensors[tensor].steps[now()]; }, reply);
}

Status Shard::RefillSlots(const wire::RefillSlots& refill_slots, wire::Reply& reply) {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  Publish(record().prepared, 0);
  for (const Segment& s : layout().segments) s.record->Set(SlotState::kFree, s.record->delivery());
  if (refill_slots.take_over()) KeepExtents(LastingExtents());
  if (refill_slots.take_over() && tenancy_.exposed()) {
    for (const auto& extent : layout().extents) RETURN_IF_ERROR(extent->RenewExchange(resources_));
    tenancy_.ClearExposed();
  }
  Sweep sweep;
  for (int64_t b = 0; b < std::ssize(layout().blocks); ++b)
    sweep.stops.push_back({b, Sweep::Use::kRead});
  sweep.work = [this](int64_t /*stop*/, const Block& block, const Pages& pages) {
    for (int64_t c = block.first_chunk; c < block.end_chunk; ++c) {
      const Chunk& chunk = layout().chunks[c];
      const Segment& segment = layout().segments[chunk.segment];
      NarrowAll(pages.state.plane(0) + chunk.at, chunk.count, SlotOf(segment, chunk),
                segment.dtype);
    }
  };
  RETURN_IF_ERROR(Run(std::move(sweep)));
  *reply.mutable_progress() = StandLocked();
  prepares_[now()].Load(*reply.mutable_progress()->mutable_last());
  return {};
}

}  // namespace offloadd
