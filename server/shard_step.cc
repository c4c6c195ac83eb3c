// A shard's steps: deliver, prepare, commit, update.
#include <algorithm>
#include <cmath>

#include "kernels/adam.h"
#include "kernels/gradient.h"
#include "proto/limits.h"
#include "server/shard.h"

namespace offloadd {
namespace {

char* SlotOf(const Segment& segment, const Chunk& chunk) {
  return segment.slot + chunk.offset * SizeOf(segment.dtype);
}

float* SumOf(const Segment& segment, const Chunk& chunk) {
  return segment.extent->accumulator() + segment.store_offset + chunk.offset;
}

template <typename... Parts>
Status OutOfOrder(const Parts&... parts) {
  return Error(absl::StatusCode::kFailedPrecondition, parts...);
}

}  // namespace

void Shard::Tasks::Append(const Layout& layout, const Segment& segment) {
  for (int64_t chunk = segment.first_chunk; chunk < segment.end_chunk; ++chunk) {
    if (starts.empty() || last_task_elements >= Chunk::kElements) {
      starts.push_back(chunks.size());
      last_task_elements = 0;
    }
    chunks.push_back(chunk);
    last_task_elements += layout.chunks[chunk].count;
  }
}

std::shared_ptr<Work> Shard::Start(const Tasks& tasks, std::function<Status(int64_t, int)> run) {
  return resources_.pool.Start(
      std::ssize(tasks.starts), [&tasks, run = std::move(run)](int64_t task, int lane) -> Status {
        const size_t end =
            task + 1 < std::ssize(tasks.starts) ? tasks.starts[task + 1] : tasks.chunks.size();
        for (size_t i = tasks.starts[task]; i < end; ++i)
          RETURN_IF_ERROR(run(tasks.chunks[i], lane));
        return {};
      });
}

StatusOr<Shard::Lock> Shard::Settle() {
  Lock lock(mutex_);
  if (record().settled == record().sequence) return lock;
  // After a failed update the state is a mixture, and every later request fails here.
  RETURN_IF_ERROR(update_->AwaitAll());
  for (const Segment& s : layout_.segments) s.record->Set(SlotState::kFree, s.record->delivery());
  Publish(record().settled, record().sequence);
  UpdateSummary();
  return lock;
}

Status Shard::Reserve() {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  if (accumulating_) return {};
  int64_t bytes = 0;
  for (const auto& extent : extents_) bytes += extent->accumulator_bytes();
  std::vector<Region> regions;
  const auto allocate = [&]() -> Status {
    for (const auto& extent : extents_) {
      ASSIGN_OR_RETURN(
          regions.emplace_back(),
          AllocateRegion("offloadd-sum", extent->accumulator_bytes(), resources_.pool));
    }
    return {};
  };
  ASSIGN_OR_RETURN(auto grant, resources_.budget.Admit(
                                   bytes, "summing gradients over backward passes", allocate));
  accumulator_grants_.push_back(std::move(grant));
  for (size_t i = 0; i < extents_.size(); ++i) extents_[i]->set_accumulator(std::move(regions[i]));
  accumulating_ = true;
  UpdateSummary();

  Tasks tasks;
  for (const Segment& segment : layout_.segments) {
    if (segment.record->state() == SlotState::kGradient) tasks.Append(layout_, segment);
  }
  RETURN_IF_ERROR(Start(tasks, [this](int64_t chunk, int lane) {
                    Fold(chunk, lane,
                         layout_.segments[layout_.chunks[chunk].segment].record->delivery());
                    return Status();
                  })->AwaitAll());
  for (const Segment& s : layout_.segments) {
    if (s.record->state() == SlotState::kGradient)
      s.record->Set(SlotState::kSummed, s.record->delivery());
  }
  return {};
}

void Shard::Fold(int64_t index, int lane, int64_t delivery) {
  const Chunk& chunk = layout_.chunks[index];
  const Segment& segment = layout_.segments[chunk.segment];
  float* sum = SumOf(segment, chunk);
  if (segment.record->state() == SlotState::kSummed) {
    Accumulate(SlotOf(segment, chunk), segment.dtype, chunk.count, sum,
               lane_record(lane).Begin(index, -delivery));
  } else {
    WidenAll(SlotOf(segment, chunk), segment.dtype, chunk.count, sum);
  }
  chunk.record->sum_squares = SumSquares(sum, DType::kFloat32, chunk.count);
  Publish(chunk.record->folded, delivery);
}

Status Shard::Deliver(const wire::Deliver& deliver) {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  const int64_t number = deliver.number();
  if (deliver.begin() < 0 || deliver.begin() > deliver.end() ||
      deliver.end() > std::ssize(layout_.segments) || number < 1 || number > kMaxSteps) {
    return Invalid("a delivery names segments that do not exist, or has no number");
  }
  const auto segments =
      std::span(layout_.segments).subspan(deliver.begin(), deliver.end() - deliver.begin());
  Tasks tasks;
  for (const Segment& segment : segments) {
    if (segment.record->delivery() >= number) continue;
    if (segment.record->state() == SlotState::kGradient) {
      return OutOfOrder("a second gradient came before accumulators were reserved");
    }
    tasks.Append(layout_, segment);
  }
  if (tasks.chunks.empty()) return {};
  prepared_ = false;
  RETURN_IF_ERROR(Start(tasks, [this, number](int64_t index, int lane) {
                    const Chunk& chunk = layout_.chunks[index];
                    const Segment& segment = layout_.segments[chunk.segment];
                    if (accumulating_) {
                      Fold(index, lane, number);
                    } else {
                      chunk.record->sum_squares =
                          SumSquares(SlotOf(segment, chunk), segment.dtype, chunk.count);
                    }
                    return Status();
                  })->AwaitAll());
  for (const Segment& segment : segments) {
    if (segment.record->delivery() >= number) continue;
    segment.record->Set(accumulating_ ? SlotState::kSummed : SlotState::kGradient, number);
  }
  return {};
}

Status Shard::Discard(const wire::Discard& discard) {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  prepared_ = false;
  for (const Segment& s : layout_.segments) {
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
  RETURN_IF_ERROR(CheckPrepare(prepare, groups_));
  RETURN_IF_ERROR(prepares_[prepare.sequence() & 1].Store(prepare, resources_));
  *prepare_.mutable_groups() = prepare.groups();
  prepared_ = true;
  reply.mutable_sum_squares()->Reserve(static_cast<int>(layout_.segments.size()));
  for (const Segment& segment : layout_.segments) {
    double sum = 0;
    if (segment.record->state() != SlotState::kFree) {
      for (int64_t c = segment.first_chunk; c < segment.end_chunk; ++c) {
        sum += layout_.chunks[c].record->sum_squares;
      }
    }
    reply.add_sum_squares(sum);
  }
  return {};
}

Status Shard::CheckCommit(const wire::Commit& commit) const {
  if (!prepared_ || commit.sequence() != record().sequence + 1) {
    return OutOfOrder("step ", commit.sequence(), " was not prepared");
  }
  if (commit.skip()) return {};
  if (!std::isfinite(commit.scale()) || commit.updated().size() != layout_.tensors.size()) {
    return Invalid("a commit needs a finite scale and a flag for each tensor");
  }
  for (const Segment& segment : layout_.segments) {
    if (commit.updated()[segment.tensor] != 0 && segment.record->state() == SlotState::kFree) {
      return OutOfOrder("tensor ", segment.tensor, " has no gradient here");
    }
  }
  return {};
}

Status Shard::Commit(const wire::Commit& commit, wire::Reply& reply) {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  ShardRecord& shard = record();
  if (commit.epoch() != shard.epoch) return OutOfOrder("epoch ", commit.epoch(), " is stale");
  if (commit.sequence() != shard.sequence || shard.sequence == 0) {
    RETURN_IF_ERROR(CheckCommit(commit));
    const int64_t before = shard.sequence & 1;
    const int64_t after = 1 - before;
    const auto updated = [&](int64_t tensor) {
      return !commit.skip() && commit.updated()[tensor] != 0;
    };
    RETURN_IF_ERROR(commits_[after].Store(commit, resources_));
    commit_ = commit;
    update_tasks_ = {};
    for (const Segment& segment : layout_.segments) {
      if (updated(segment.tensor)) update_tasks_.Append(layout_, segment);
    }
    for (int64_t t = 0; t < std::ssize(layout_.tensors); ++t) {
      layout_.tensors[t].steps[after] = layout_.tensors[t].steps[before] + (updated(t) ? 1 : 0);
    }
    shard.steps[after] = shard.steps[before] + (commit.skip() ? 0 : 1);
    shard.skipped_steps[after] = shard.skipped_steps[before] + (commit.skip() ? 1 : 0);
    Publish(shard.sequence, commit.sequence());
    prepared_ = retractable_ = false;
    update_ = Start(update_tasks_, [this](int64_t chunk, int lane) { return Update(chunk, lane); });
    UpdateSummary();
  }
  reply.set_steps(shard.steps[shard.sequence & 1]);
  return {};
}

Status Shard::Update(int64_t index, int lane) {
  const Chunk& chunk = layout_.chunks[index];
  const Segment& segment = layout_.segments[chunk.segment];
  const Tensor& tensor = layout_.tensors[segment.tensor];
  const wire::Group& group = prepare_.groups(tensor.description->group());
  const AdamSettings settings = {
      .lr = group.lr(),
      .beta1 = group.beta1(),
      .beta2 = group.beta2(),
      .eps = group.eps(),
      .weight_decay = group.weight_decay(),
      .decoupled = group.decoupled(),
      .gradient_scale = group.maximize() ? -commit_.scale() : commit_.scale(),
      .step = tensor.steps[commit_.sequence() & 1],
  };
  const float* sum =
      segment.record->state() == SlotState::kSummed ? SumOf(segment, chunk) : nullptr;
  RETURN_IF_ERROR(segment.extent->store().Modify(
      {segment.store_offset + chunk.offset, chunk.count}, [&](const ChunkState& state) {
        AdamUpdate(
            settings,
            {state[0], state[1], state[2], sum, SlotOf(segment, chunk), segment.dtype, chunk.count},
            lane_record(lane).Begin(index, commit_.sequence()));
      }));
  Publish(chunk.record->updated, commit_.sequence());
  return {};
}

Status Shard::Await(const wire::Await& await, wire::Reply& reply) {
  if (!update_) return OutOfOrder("no step was committed");
  const Tasks& tasks = update_tasks_;
  const auto first_segment = [&](size_t start) {
    return layout_.chunks[tasks.chunks[start]].segment;
  };
  const auto needed = std::ranges::partition_point(
      tasks.starts, [&](size_t start) { return first_segment(start) < await.end(); });
  ASSIGN_OR_RETURN(const int64_t done, update_->Await(needed - tasks.starts.begin()));
  if (done < update_->count()) {
    reply.set_segments_ready(first_segment(tasks.starts[done]));
    return {};
  }
  reply.set_segments_ready(std::ssize(layout_.segments));
  reply.set_update_seconds(update_->seconds());
  const std::lock_guard lock(summary_mutex_);
  summary_.update_seconds = update_->seconds();
  return {};
}

}  // namespace offloadd
