#include "server/shard/state_io.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kernels/gradient.h"
#include "kernels/move.h"
#include "kernels/state_codec.h"
#include "server/shard/chunk_update.h"
#include "server/shard/reader.h"

namespace offloadd {
namespace {

// Elements of one state in one segment.
struct Range {
  int64_t segment;
  int state;  // An index into the rule's states, or -1.
  int64_t offset, count;
};

Status CheckRange(const Range& r, const Layout& layout) {
  if (r.segment < 0 || r.segment >= std::ssize(layout.segments) || r.state < 0 || r.offset < 0 ||
      r.count < 0 || r.offset > layout.segments[r.segment].count - r.count) {
    return Invalid("no such state, segment or range");
  }
  return {};
}

// The part of a range that lies in one block.
struct RangePart {
  int64_t block, at, count;
  size_t range;
  int64_t done;  // How many elements of the range come before it.
};

std::vector<RangePart> PartsByBlock(std::span<const Range> ranges, const Layout& layout) {
  constexpr int64_t kSize = StoreShape::kBlockElements;
  std::vector<RangePart> parts;
  for (size_t r = 0; r < ranges.size(); ++r) {
    const Segment& segment = layout.segments[ranges[r].segment];
    for (int64_t done = 0; done < ranges[r].count;) {
      const int64_t at = segment.store_offset + ranges[r].offset + done;
      const int64_t chunk = segment.first_chunk + at / kSize - segment.store_offset / kSize;
      const int64_t count = std::min(kSize - at % kSize, ranges[r].count - done);
      parts.push_back({layout.chunks[chunk].block, at % kSize, count, r, done});
      done += count;
    }
  }
  std::ranges::stable_sort(parts, {}, &RangePart::block);
  return parts;
}

// Each block is loaded once, however many of the ranges lie in it. `visit` runs on several threads.
BlockLoop LoopOverRanges(std::span<const Range> ranges, const Layout& layout, BlockLoop::Use use,
                         absl::FunctionRef<void(const RangePart& part, const Page& state)> visit) {
  std::vector<RangePart> parts = PartsByBlock(ranges, layout);
  BlockLoop loop;
  std::vector<size_t> starts;
  for (size_t p = 0; p < parts.size(); ++p) {
    if (loop.EndsWith(parts[p].block)) continue;
    loop.items.push_back({parts[p].block, use});
    starts.push_back(p);
  }
  starts.push_back(parts.size());
  loop.body = [parts = std::move(parts), starts = std::move(starts), visit](
                  int64_t item, const Block& /*block*/, const Pages& pages) {
    for (size_t p = starts[item]; p < starts[item + 1]; ++p) visit(parts[p], pages.state);
  };
  return loop;
}

const char* DataOf(const wire::Write& write, int64_t element) {
  return write.data().data() + element * SizeOf(static_cast<DType>(write.dtype()));
}

// Returns how many values it has replaced.
int64_t MergePart(const UpdateRule& rule, int state, const wire::Write& write,
                  const RangePart& part, const Page& page) {
  int64_t replaced = 0;
  VisitDecoded(
      rule, state, page, part.at, part.count, true, [&](std::span<float> values, int64_t offset) {
        replaced +=
            MergeWeights(DataOf(write, part.done + offset), static_cast<DType>(write.dtype()),
                         std::ssize(values), values.data());
      });
  return replaced;
}

// The same for the master, but an average that is still the master stays so.
int64_t MergePartWithAverage(const UpdateRule& rule, const wire::Write& write,
                             const RangePart& part, const Page& page) {
  const PlanePointers planes = rule.schema.Advance(page.planes, part.at);
  std::vector<float> before(part.count), after(part.count);
  DecodeState(rule, 0, planes, part.count, before.data());
  const int64_t replaced = MergePart(rule, 0, write, part, page);
  DecodeState(rule, 0, planes, part.count, after.data());
  auto* average = static_cast<float*>(planes[rule.schema.size() - 1]);
  for (int64_t i = 0; i < part.count; ++i) {
    if (average[i] == before[i]) average[i] = after[i];
  }
  return replaced;
}

// Returns whether the format could hold the values.
bool WritePart(const UpdateRule& rule, int state, const wire::Write& write, const RangePart& part,
               const Page& page) {
  constexpr int64_t kStride = 4096;
  float values[kStride];
  bool fits = true;
  for (int64_t done = 0; done < part.count; done += kStride) {
    const int64_t count = std::min(kStride, part.count - done);
    const PlanePointers planes = rule.schema.Advance(page.planes, part.at + done);
    WidenAll(DataOf(write, part.done + done), static_cast<DType>(write.dtype()), count, values);
    fits &= EncodeState(rule, state, values, count, planes);
  }
  return fits;
}

bool IsStepCount(int64_t steps) { return steps >= 0 && steps <= kMaxSteps; }

}  // namespace

Status StateIo::Read(const wire::Read& read, wire::Reply& reply) const {
  const Layout& layout = extents_.layout();
  const UpdateRule& rule = root_.rule();
  const Range range = {read.segment(), IndexOfState(rule, read.state()), read.offset(),
                       read.count()};
  RETURN_IF_ERROR(CheckRange(range, layout));
  if (read.count() > kMaxPieceBytes / 4) return Invalid("the range is too long for one read");
  reply.mutable_data()->resize(read.count() * 4);
  char* to = reply.mutable_data()->data();
  const auto copy = [&](const RangePart& part, const Page& state) {
    DecodeState(rule, range.state, rule.schema.Advance(state.planes, part.at), part.count,
                to + part.done * 4);
  };
  return RunLoop(root_.resources().pool, layout,
                 LoopOverRanges({&range, 1}, layout, BlockLoop::Use::kRead, copy));
}

Status StateIo::Describe(const wire::Describe& describe, wire::Reply& reply) const {
  const Layout& layout = extents_.layout();
  const auto steps = [&](int64_t tensor) { return log_.StepsOf(layout.tensors[tensor]); };
  return DescribeExtent(layout, describe.extent(), steps, reply);
}

Status StateIo::Write(std::span<const wire::Write* const> writes, wire::Reply& reply) {
  const Layout& layout = extents_.layout();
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
    ranges.push_back({write->segment(), IndexOfState(root_.rule(), write->state()), write->offset(),
                      bytes / size});
    RETURN_IF_ERROR(CheckRange(ranges.back(), layout));
    // An extent that no step has used is only getting its first weights, and a take-over drops it.
    overwrites |=
        !write->merge() && layout.segments[write->segment()].extent->number() < log_.used_extents();
  }
  ShardRecord& record = root_.record();
  load_.NoteWrite();
  if (overwrites) Publish(record.overwritten, log_.sequence() + 1);
  if (!writes.empty() && writes[0]->merge()) Publish(record.merged, log_.sequence() + 1);
  Publish(record.writes, record.writes + 1);
  std::atomic<int64_t> replaced = 0;
  std::atomic<bool> fits = true;
  const auto change = [&](const RangePart& part, const Page& state) {
    const wire::Write& write = *writes[part.range];
    const UpdateRule& rule = root_.rule();
    const int index = ranges[part.range].state;
    const bool has_average = rule.averaged && index == 0;
    // A script may load its weights after the optimizer's state, until its next step.
    const bool is_starting = log_.committed().commit.sequence() == 0 && log_.steps() > 0;
    if (write.merge()) {
      replaced += has_average && is_starting ? MergePartWithAverage(rule, write, part, state)
                                             : MergePart(rule, index, write, part, state);
    } else if (!WritePart(rule, index, write, part, state)) {
      fits = false;
    }
    if (has_average && (!write.merge() || log_.steps() == 0)) {
      const PlanePointers planes = rule.schema.Advance(state.planes, part.at);
      DecodeState(rule, 0, planes, part.count, planes[rule.schema.size() - 1]);
    }
  };
  BlockLoop loop = LoopOverRanges(ranges, layout, BlockLoop::Use::kChange, change);
  RETURN_IF_ERROR(leases_.StartChange(layout, std::move(loop))->AwaitAll());
  reply.set_replaced(replaced);
  if (!fits && !load_.exists()) {
    return absl::DataLossError(
        "an exp_avg was too large for the compact format, which measures it by exp_avg_sq: write "
        "that first");
  }
  return {};
}

Status StateIo::Count(const wire::Count& count, wire::Reply& reply) {
  const std::vector<Tensor>& tensors = extents_.layout().tensors;
  if (count.tensor() < -1 || count.tensor() >= std::ssize(tensors)) {
    return Invalid("there is no tensor ", count.tensor());
  }
  if (!IsStepCount(count.steps())) return Invalid("a step count cannot be ", count.steps());
  if (count.set()) load_.NoteWrite();
  if (count.tensor() < 0) {
    if (count.set()) log_.SetSteps(count.steps());
    reply.set_steps(log_.steps());
  } else {
    if (count.set()) log_.SetStepsOf(tensors[count.tensor()], count.steps());
    reply.set_steps(log_.StepsOf(tensors[count.tensor()]));
  }
  return {};
}

Status StateIo::BeginLoad(const wire::BeginLoad& begin) {
  if (std::ssize(begin.folder()) > kMaxLoadFolderBytes) {
    return Invalid("a load's folder has ", begin.folder().size(), " bytes; the limit is ",
                   kMaxLoadFolderBytes);
  }
  if (begin.restore_bytes() < 0 || begin.restore_bytes() > kMaxMessageBytes) {
    return Invalid("a load cannot end with a message of ", begin.restore_bytes(), " bytes");
  }
  RETURN_IF_ERROR(log_.MakeRoomForRestore(begin.restore_bytes()));
  return load_.Begin(begin.folder(), extents_.size());
}

Status StateIo::AbandonLoad() {
  if (load_.has_written()) {
    return absl::FailedPreconditionError("a load that has written cannot be abandoned");
  }
  load_.End();
  return {};
}

Status StateIo::Restore(const wire::Restore& restore) {
  const Layout& layout = extents_.layout();
  if (restore.tensor_steps_size() != std::ssize(layout.tensors) || !IsStepCount(restore.steps()) ||
      !IsStepCount(restore.skipped_steps()) ||
      !std::ranges::all_of(restore.tensor_steps(), IsStepCount)) {
    return Invalid("a restore needs a step count for the job and for each tensor");
  }
  RETURN_IF_ERROR(CheckPrepare(restore.settings(), 0));
  RETURN_IF_ERROR(log_.MakeRoomForRestore(static_cast<int64_t>(restore.settings().ByteSizeLong())));
  ShardRecord& record = root_.record();
  load_.NoteWrite();
  // Between the two stores to `overwritten` the state counts as damaged, so the order of the stores
  // in between does not matter. The load ends last: until then the next trainer makes it again.
  Publish(record.overwritten, log_.sequence() + 1);
  RETURN_IF_ERROR(log_.Restore(restore, layout));
  record.merged = 0;
  record.restored = 1;
  record.since_3.last_load = static_cast<int64_t>(restore.load_id());
  ++record.writes;
  Publish(record.overwritten, 0);
  load_.End();
  return {};
}

Status StateIo::CopyWeightsToSlots(bool average) {
  const Layout& layout = extents_.layout();
  BlockLoop loop;
  for (int64_t b = 0; b < std::ssize(layout.blocks); ++b) {
    loop.items.push_back({b, BlockLoop::Use::kRead});
  }
  loop.body = [&](int64_t /*item*/, const Block& block, const Pages& pages) {
    for (int64_t c = block.first_chunk; c < block.end_chunk; ++c) {
      CopyWeightsToSlot(root_.rule(), layout, layout.chunks[c], pages.state, average);
    }
  };
  return RunLoop(root_.resources().pool, layout, std::move(loop));
}

void StateIo::Report(wire::ShardProgress& progress) const {
  const ShardRecord& record = root_.record();
  progress.set_writes(record.writes);
  progress.set_has_state(has_state());
  progress.set_merged(record.merged == log_.sequence() + 1);
  progress.set_load_id(record.since_3.last_load);
  const bool overwritten = record.overwritten == log_.sequence() + 1;
  if (load_.exists()) {
    progress.set_loading(std::string(load_.folder()));
    progress.set_load_has_written(load_.has_written() || overwritten);
    progress.set_damage("its state was being overwritten by a load that has not ended");
  } else if (overwritten) {
    progress.set_damage("its state was being overwritten, and no step has followed");
  }
}

}  // namespace offloadd
