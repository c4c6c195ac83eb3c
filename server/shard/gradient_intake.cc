#include "server/shard/gradient_intake.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "kernels/gradient.h"
#include "server/shard/block_loop.h"

namespace offloadd {
namespace {

// A block's old sums need not be loaded if none of its segments has one yet.
BlockLoop::Use UseOfSums(const Layout& layout, const Block& block) {
  for (int64_t c = block.first_chunk; c < block.end_chunk; ++c) {
    const Segment& segment = layout.segments[layout.chunks[c].segment];
    if (segment.record->state() == SlotState::kSummed) return BlockLoop::Use::kChange;
  }
  return BlockLoop::Use::kReplace;
}

// Each of the three ways may be repeated after a kill. The first gradient overwrites the sum. A
// copy is kept whole or not at all, and the loop's stamp says which. In place, the undo record
// resumes a chunk that was begun, and `summed` marks one that was finished.
void AddChunkToSum(const Layout& layout, const Block& block, int64_t index, const Page& sums,
                   int64_t number, wire::Deliver::Source source) {
  const Chunk& chunk = layout.chunks[index];
  const Segment& segment = layout.segments[chunk.segment];
  const char* slot = SlotOf(segment, chunk);
  const Passes passes = {source == wire::Deliver::SOURCE_SLOTS ? slot : SpareSlotOf(segment, chunk),
                         source == wire::Deliver::SOURCE_SPARES_THEN_SLOTS ? slot : nullptr,
                         segment.dtype};
  float* sum = sums.plane(0) + chunk.at;
  double& squares = chunk.record->sum_squares;
  if (segment.record->state() != SlotState::kSummed) {
    squares = BeginSum(passes, chunk.count, sum);
  } else if (!sums.in_place) {
    UndoRecord undo = {};
    squares = AddToSum(passes, chunk.count, sum, undo);
  } else if (chunk.record->summed != number) {
    squares = AddToSum(passes, chunk.count, sum, block.record->Begin(index, -number));
    Publish(chunk.record->summed, number);
  } else {  // An older daemon took the norm only after that store.
    squares = SumSquares(sum, DType::kFloat32, chunk.count);
  }
}

// The delivery's number stays, so that a late repeat of it still does nothing.
void FreeSlot(const Segment& segment) {
  segment.record->Set(SlotState::kFree, segment.record->delivery());
}

}  // namespace

Status GradientIntake::Deliver(const wire::Deliver& deliver) {
  const Layout& layout = extents_.layout();
  const int64_t number = deliver.number();
  if (deliver.begin() < 0 || deliver.begin() > deliver.end() ||
      deliver.end() > std::ssize(layout.segments) || number < 1 || number > kMaxSteps) {
    return Invalid("a delivery names segments that do not exist, or has no number");
  }
  const auto is_new = [&](const Segment& segment) { return segment.record->delivery() < number; };
  bool any = false;
  for (int64_t s = deliver.begin(); s < deliver.end(); ++s) {
    const Segment& segment = layout.segments[s];
    any |= is_new(segment);
    if (is_new(segment) && segment.record->state() == SlotState::kGradient) {
      return OutOfOrder("a second gradient came before accumulators were reserved");
    }
    if (is_new(segment) && deliver.source() != wire::Deliver::SOURCE_SLOTS &&
        (!extents_.has_sums() || segment.extent->spare() == nullptr)) {
      return OutOfOrder("a gradient came in spare slots that were not lent");
    }
  }
  if (!any) return {};
  log_.CancelPrepare();
  // Before any segment has the number, so that a trainer that attaches counts on from above it.
  Publish(root_.record().deliveries, std::max(deliveries(), number));
  if (const int64_t step = log_.sequence() + 1; std::exchange(read_ahead_for_, step) != step) {
    for (const auto& extent : layout.extents) extent->state().ReadAhead(0);
  }
  return TakeIn(deliver.begin(), deliver.end(), number, deliver.source(), is_new);
}

Status GradientIntake::MoveSlotsToSums() {
  return TakeIn(
      0, std::ssize(extents_.layout().segments), 0, wire::Deliver::SOURCE_SLOTS,
      [](const Segment& segment) { return segment.record->state() == SlotState::kGradient; });
}

// Takes the gradients in the chosen segments' slots into the norm, and into the sums if there are
// any. A `number` of zero is for gradients that were delivered before there were sums.
Status GradientIntake::TakeIn(int64_t begin, int64_t end, int64_t number,
                              wire::Deliver::Source source,
                              absl::FunctionRef<bool(const Segment&)> chosen) {
  using Use = BlockLoop::Use;
  const Layout& layout = extents_.layout();
  const bool has_sums = extents_.has_sums();
  const auto segments = std::span(layout.segments).subspan(begin, end - begin);
  BlockLoop loop = {.stamp = -number};
  for (const Segment& segment : segments) {
    for (int64_t c = segment.first_chunk; c < segment.end_chunk && chosen(segment); ++c) {
      const int64_t block = layout.chunks[c].block;
      if (loop.EndsWith(block)) continue;
      loop.items.push_back(
          {block, Use::kNone, has_sums ? UseOfSums(layout, layout.blocks[block]) : Use::kNone});
    }
  }
  loop.body = [&](int64_t /*item*/, const Block& block, const Pages& pages) {
    if (has_sums) lagging_.CatchUp(block);  // Its gradient is about to be overwritten.
    for (int64_t c = block.first_chunk; c < block.end_chunk; ++c) {
      const Chunk& chunk = layout.chunks[c];
      const Segment& segment = layout.segments[chunk.segment];
      if (chunk.segment < begin || chunk.segment >= end || !chosen(segment)) continue;
      if (has_sums) {
        AddChunkToSum(layout, block, c, pages.sums, number, source);
      } else {
        chunk.record->sum_squares = SumSquares(SlotOf(segment, chunk), segment.dtype, chunk.count);
      }
    }
  };
  RETURN_IF_ERROR(RunLoop(root_.resources().pool, layout, std::move(loop)));
  const SlotState state = has_sums ? SlotState::kSummed : SlotState::kGradient;
  for (const Segment& s : segments) {
    if (chosen(s)) s.record->Set(state, std::max(number, s.record->delivery()));
  }
  return {};
}

void GradientIntake::Discard(const wire::Discard& discard) {
  log_.CancelPrepare();
  for (const Segment& segment : extents_.layout().segments) {
    if (segment.tensor >= discard.begin() && segment.tensor < discard.end()) FreeSlot(segment);
  }
}

void GradientIntake::DiscardAll() {
  log_.CancelPrepare();
  ReleaseSlots();
}

void GradientIntake::ReleaseSlots() {
  for (const Segment& segment : extents_.layout().segments) FreeSlot(segment);
}

Status GradientIntake::CheckCommit(const wire::Commit& commit) const {
  if (commit.skip()) return {};
  const Layout& layout = extents_.layout();
  if (!std::isfinite(commit.scale()) || commit.updated().size() != layout.tensors.size()) {
    return Invalid("a commit needs a finite scale and a flag for each tensor");
  }
  for (const Segment& segment : layout.segments) {
    if (commit.updated()[segment.tensor] != 0 && segment.record->state() == SlotState::kFree) {
      return OutOfOrder("tensor ", segment.tensor, " has no gradient here");
    }
  }
  return {};
}

double GradientIntake::SumSquaresOf(const Segment& segment) const {
  if (segment.record->state() == SlotState::kFree) return 0;
  double sum = 0;
  for (int64_t c = segment.first_chunk; c < segment.end_chunk; ++c) {
    sum += extents_.layout().chunks[c].record->sum_squares;
  }
  return sum;
}

}  // namespace offloadd
