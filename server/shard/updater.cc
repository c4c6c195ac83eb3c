// A shard's steps: deliver, prepare, commit, update.
#include <algorithm>
#include <cmath>

#include "kernels/gradient.h"
#include "kernels/update.h"
#include "server/shard/shard.h"

namespace offloadd {
namespace {

using Use = Sweep::Use;

template <typename... Parts>
Status OutOfOrder(const Parts&... parts) {
  return Error(absl::StatusCode::kFailedPrecondition, parts...);
}

// Leaves the slot as it is, since the update must be repeated if the copy is never kept.
double UpdateCopy(const UpdateSettings& settings, const UpdateArrays& whole) {
  constexpr int64_t kStride = 4096;
  alignas(64) char scratch[kStride * 4];
  const StateSchema schema = RuleOf(settings.algorithm).schema;
  double moved = 0;
  for (int64_t at = 0; at < whole.count; at += kStride) {
    UpdateArrays part = whole.Part(schema, at, std::min(kStride, whole.count - at));
    part.slot = memcpy(scratch, part.slot, part.count * SizeOf(part.slot_dtype));
    UndoRecord undo;
    undo.tiles_begun = 0;
    moved += ApplyUpdate(settings, part, undo);
  }
  return moved;
}

}  // namespace

StatusOr<Shard::Lock> Shard::Settle() {
  Lock lock(mutex_);
  if (record().settled == record().sequence) return lock;
  // After a failed update the state is a mixture, and every later request fails here.
  RETURN_IF_ERROR(update_->AwaitAll());
  for (const Segment& s : layout().segments) s.record->Set(SlotState::kFree, s.record->delivery());
  Publish(record().settled, record().sequence);
  read_ahead_ = false;
  UpdateSummary();
  return lock;
}

Status Shard::Run(Sweep sweep) {
  return resources_.pool.Start(WorkOf(layout(), std::move(sweep)))->AwaitAll();
}

Status Shard::Reserve(RamShare share) {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  if (record().accumulating == 0) {
    Placement placement = PlacementFor(share);
    Status status;
    for (const auto& extent : layout().extents) {
      if (status.ok()) status = extent->AddSums(placement, resources_);
    }
    if (!status.ok()) {
      for (const auto& extent : layout().extents) extent->DropSums();
      return status;
    }
    Publish(record().accumulating, 1);
    UpdateSummary();
  }
  return TakeIn(0, std::ssize(layout().segments), 0, [](const Segment& segment) {
    return segment.record->state() == SlotState::kGradient;
  });
}

Status Shard::Deliver(const wire::Deliver& deliver) {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  const int64_t number = deliver.number();
  if (deliver.begin() < 0 || deliver.begin() > deliver.end() ||
      deliver.end() > std::ssize(layout().segments) || number < 1 || number > kMaxSteps) {
    return Invalid("a delivery names segments that do not exist, or has no number");
  }
  const auto is_new = [&](const Segment& segment) { return segment.record->delivery() < number; };
  bool any = false;
  for (int64_t s = deliver.begin(); s < deliver.end(); ++s) {
    const Segment& segment = layout().segments[s];
    any |= is_new(segment);
    if (is_new(segment) && segment.record->state() == SlotState::kGradient) {
      return OutOfOrder("a second gradient came before accumulators were reserved");
    }
  }
  if (!any) return {};
  Publish(record().prepared, 0);
  Publish(record().deliveries, std::max(record().deliveries, number));
  if (!std::exchange(read_ahead_, true)) {
    for (const auto& extent : layout().extents) extent->state().ReadAhead(0);
  }
  return TakeIn(deliver.begin(), deliver.end(), number, is_new);
}

Sweep::Use Shard::SumsUse(int64_t block) const {
  if (record().accumulating == 0) return Use::kNone;
  const Block& b = layout().blocks[block];
  for (int64_t c = b.first_chunk; c < b.end_chunk; ++c) {
    const Segment& segment = layout().segments[layout().chunks[c].segment];
    if (segment.record->state() == SlotState::kSummed) return Use::kChange;
  }
  return Use::kReplace;
}

// Takes the gradients in the chosen segments' slots into the norm, and into the sums if there are
// any. A `number` of zero is for gradients that were delivered before there were sums.
Status Shard::TakeIn(int64_t begin, int64_t end, int64_t number,
                     absl::FunctionRef<bool(const Segment&)> chosen) {
  const auto segments = std::span(layout().segments).subspan(begin, end - begin);
  Sweep sweep = {.stamp = -number};
  for (const Segment& segment : segments) {
    for (int64_t c = segment.first_chunk; c < segment.end_chunk && chosen(segment); ++c) {
      const int64_t block = layout().chunks[c].block;
      if (!sweep.stops.empty() && sweep.stops.back().block == block) continue;
      sweep.stops.push_back({block, Use::kNone, SumsUse(block)});
    }
  }
  sweep.work = [&](int64_t /*stop*/, const Block& block, const Pages& pages) {
    for (int64_t c = block.first_chunk; c < block.end_chunk; ++c) {
      const Chunk& chunk = layout().chunks[c];
      const Segment& segment = layout().segments[chunk.segment];
      if (chunk.segment < begin || chunk.segment >= end || !chosen(segment)) continue;
      if (record().accumulating != 0) {
        Fold(block, c, pages.sums, number);
      } else {
        chunk.record->sum_squares = SumSquares(SlotOf(segment, chunk), segment.dtype, chunk.count);
      }
    }
  };
  RETURN_IF_ERROR(Run(std::move(sweep)));
  const SlotState state = record().accumulating != 0 ? SlotState::kSummed : SlotState::kGradient;
  for (const Segment& s : segments) {
    if (chosen(s)) s.record->Set(state, std::max(number, s.record->delivery()));
  }
  return {};
}

void Shard::Fold(const Block& block, int64_t index, const Page& sums, int64_t number) const {
  const Chunk& chunk = layout().chunks[index];
  const Segment& segment = layout().segments[chunk.segment];
  float* sum = sums.plane(0) + chunk.at;
  if (segment.record->state() != SlotState::kSummed) {
    WidenAll(SlotOf(segment, chunk), segment.dtype, chunk.count, sum);
  } else if (!sums.in_place) {
    UndoRecord undo = {};
    Accumulate(SlotOf(segment, chunk), segment.dtype, chunk.count, sum, undo);
  } else if (chunk.record->folded != number) {
    Accumulate(SlotOf(segment, chunk), segment.dtype, chunk.count, sum,
               block.record->Begin(index, -number));
    Publish(chunk.record->folded, number);
  }
  chunk.record->sum_squares = SumSquares(sum, DType::kFloat32, chunk.count);
}

Status Shard::Discard(const wire::Discard& discard) {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  Publish(record().prepared, 0);
  for (const Segment& s : layout().segments) {
    if (s.tensor < discard.begin() || s.tensor >= discard.end()) continue;
    s.record->Set(SlotState::kFree, s.record->delivery());
  }
  return {};
}

Status Shard::Prepare(const wire::Prepare& prepare, wire::Reply& reply) {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  if (prepare.sequence() != record().sequence + 1) {
    return OutOfOrder("step ", prepare.sequence(), " cannot follow step ", record().sequence);
  }
  RETURN_IF_ERROR(CheckNoOpenLoad());
  RETURN_IF_ERROR(CheckPrepare(prepare, layout().groups));
  JournalEntry& entry = prepares_[1 - now()];
  const auto bytes = static_cast<int64_t>(prepare.ByteSizeLong());
  RETURN_IF_ERROR(AdmitSteps(bytes));
  RETURN_IF_ERROR(entry.MakeRoom(bytes, resources_));
  Publish(record().prepared, 0);
  RETURN_IF_ERROR(entry.Store(prepare, resources_));
  Publish(record().prepared, prepare.sequence());
  *prepare_.mutable_groups() = prepare.groups();
  prepare_.set_loss_scale(prepare.loss_scale());
  prepare_.set_max_grad_norm(prepare.max_grad_norm());
  reply.mutable_sum_squares()->Reserve(static_cast<int>(layout().segments.size()));
  for (const Segment& segment : layout().segments) reply.add_sum_squares(SumSquaresOf(segment));
  return {};
}

double Shard::SumSquaresOf(const Segment& segment) const {
  if (segment.record->state() == SlotState::kFree) return 0;
  double sum = 0;
  for (int64_t c = segment.first_chunk; c < segment.end_chunk; ++c) {
    sum += layout().chunks[c].record->sum_squares;
  }
  return sum;
}

Status Shard::CheckCommit(const wire::Commit& commit) const {
  if (commit.sequence() != record().sequence + 1 || record().prepared != commit.sequence()) {
    return OutOfOrder("step ", commit.sequence(), " was not prepared");
  }
  RETURN_IF_ERROR(CheckNoOpenLoad());
  if (commit.skip()) return {};
  if (!std::isfinite(commit.scale()) || commit.updated().size() != layout().tensors.size()) {
    return Invalid("a commit needs a finite scale and a flag for each tensor");
  }
  for (const Segment& segment : layout().segments) {
    if (commit.updated()[segment.tensor] != 0 && segment.record->state() == SlotState::kFree) {
      return OutOfOrder("tensor ", segment.tensor, " has no gradient here");
    }
  }
  return {};
}

Status Shard::Commit(const wire::Commit& commit, wire::Reply& reply) {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  ShardRecord& shard = record();
  if (commit.epoch() != tenancy_.epoch()) {
    return OutOfOrder("epoch ", commit.epoch(), " is stale: another trainer has attached");
  }
  if (commit.sequence() != shard.sequence || shard.sequence == 0) {
    RETURN_IF_ERROR(CheckCommit(commit));
    const int64_t before = now();
    const int64_t after = 1 - before;
    RETURN_IF_ERROR(commits_[after].Store(commit, resources_));
    commit_ = commit;
    for (size_t t = 0; t < layout().tensors.size(); ++t) {
      int64_t* steps = layout().tensors[t].steps;
      steps[after] = steps[before] + (!commit.skip() && commit.updated()[t] != 0 ? 1 : 0);
    }
    shard.steps[after] = shard.steps[before] + (commit.skip() ? 0 : 1);
    shard.skipped_steps[after] = shard.skipped_steps[before] + (commit.skip() ? 1 : 0);
    shard.used_extents[after] = std::ssize(layout().extents);
    Publish(shard.sequence, commit.sequence());
    StartUpdate();
    NoteSettings(prepare_);
    NoteGradients();
    NoteStep();
    UpdateSummary();
  }
  reply.set_steps(shard.steps[now()]);
  return {};
}

bool Shard::IsDue(const Chunk& chunk) const {
  return !commit_.skip() && commit_.updated()[layout().segments[chunk.segment].tensor] != 0 &&
         chunk.record->updated != commit_.sequence();
}

void Shard::StartUpdate() {
  Sweep sweep = {.stamp = commit_.sequence()};
  update_blocks_.clear();
  update_squares_.assign(layout().chunks.size(), 0);
  for (const Chunk& chunk : layout().chunks) {
    if (!IsDue(chunk) || (!update_blocks_.empty() && update_blocks_.back() == chunk.block))
      continue;
    update_blocks_.push_back(chunk.block);
    sweep.stops.push_back(
        {chunk.block, Use::kChange, record().accumulating != 0 ? Use::kRead : Use::kNone});
  }
  sweep.work = [this](int64_t /*stop*/, const Block& block, const Pages& pages) {
    for (int64_t c = block.first_chunk; c < block.end_chunk; ++c) {
      if (IsDue(layout().chunks[c])) update_squares_[c] = Update(block, c, pages);
    }
  };
  // Only now may the weights of a copy take the gradient's place.
  sweep.kept = [this](int64_t /*stop*/, const Block& block, const Pages& pages) {
    for (int64_t c = block.first_chunk; c < block.end_chunk; ++c) {
      const Chunk& chunk = layout().chunks[c];
      const Segment& segment = layout().segments[chunk.segment];
      if (!IsDue(chunk)) continue;
      NarrowAll(pages.state.plane(0) + chunk.at, chunk.count, SlotOf(segment, chunk),
                segment.dtype);
      Publish(chunk.record->updated, commit_.sequence());
    }
  };
  update_ = leases_->StartChange(layout(), std::move(sweep));
}

double Shard::Update(const Block& block, int64_t index, const Pages& pages) const {
  const Chunk& chunk = layout().chunks[index];
  const Segment& segment = layout().segments[chunk.segment];
  const Tensor& tensor = layout().tensors[segment.tensor];
  const wire::Group& group = prepare_.groups(tensor.description->group());
  const UpdateSettings settings = {
      .algorithm = static_cast<Algorithm>(open_.algorithm()),
      .lr = group.lr(),
      .beta1 = group.beta1(),
      .beta2 = group.beta2(),
      .eps = group.eps(),
      .weight_decay = group.weight_decay(),
      .decoupled = group.decoupled(),
      .gradient_scale = group.maximize() ? -commit_.scale() : commit_.scale(),
      .step = tensor.steps[commit_.sequence() & 1],
      .bias_correction = !group.no_bias_correction(),
      .nesterov = group.nesterov(),
      .dampening = group.dampening(),
      .lr_decay = group.lr_decay(),
      .initial_sum = group.initial_sum(),
  };
  const UpdateArrays arrays = {
      schema().Advance(pages.state.planes, chunk.at),
      segment.record->state() == SlotState::kSummed ? pages.sums.plane(0) + chunk.at : nullptr,
      SlotOf(segment, chunk), segment.dtype, chunk.count};
  if (!pages.state.in_place) return UpdateCopy(settings, arrays);
  const double moved =
      ApplyUpdate(settings, arrays, block.record->Begin(index, commit_.sequence()));
  Publish(chunk.record->updated, commit_.sequence());
  return moved;
}

Status Shard::Await(const wire::Await& await, wire::Reply& reply) {
  if (record().sequence == 0) return OutOfOrder("no step was committed");
  reply.set_segments_ready(std::ssize(layout().segments));
  if (!update_) return {};  // An earlier daemon finished it.
  const auto first_segment = [&](int64_t block) {
    return layout().chunks[layout().blocks[block].first_chunk].segment;
  };
  const auto needed = std::ranges::partition_point(
      update_blocks_, [&](int64_t block) { return first_segment(block) < await.end(); });
  ASSIGN_OR_RETURN(const int64_t done, update_->Await(needed - update_blocks_.begin()));
  if (done < update_->count()) {
    reply.set_segments_ready(first_segment(update_blocks_[done]));
    return {};
  }
  reply.set_update_seconds(update_->seconds());
  returned_ = record().sequence;
  const std::lock_guard lock(summary_mutex_);
  summary_.update_seconds = update_->seconds();
  return {};
}

}  // namespace offloadd
