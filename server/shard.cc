// A shard's memory and the access to its state. The steps are in shard_step.cc.
#include "server/shard.h"

#include <algorithm>

#include "kernels/gradient.h"
#include "kernels/move.h"
#include "proto/limits.h"

namespace offloadd {
namespace {

// A session's request and reply, parsed and serialized.
constexpr int64_t kSessionBytes = 4 * kMaxPieceBytes;

}  // namespace

StatusOr<std::shared_ptr<Shard>> Shard::Create(const wire::Open& open, std::string client,
                                               Resources resources) {
  if (open.version() < 1 || open.version() > kProtocolVersion) {
    return Error(absl::StatusCode::kFailedPrecondition, "the library speaks protocol ",
                 open.version(), " and this daemon (", kVersion, ") only up to ", kProtocolVersion,
                 ": upgrade it");
  }
  if (open.rank() < 0 || open.rank() >= open.world_size() || open.model_parallel_rank() < 0 ||
      std::ssize(open.program()) > kMaxNameBytes) {
    return Invalid("a shard needs a rank within its world and a short program name");
  }
  auto shard = std::make_shared<Shard>(open, std::move(client), resources);
  const auto fixed =
      static_cast<int64_t>(sizeof(ShardRecord) + resources.pool.threads() * sizeof(LaneRecord));
  const auto described = static_cast<int>(open.ByteSizeLong());
  const int64_t bytes = WholePages(fixed + described);
  const auto allocate = [&]() -> Status {
    ASSIGN_OR_RETURN(shard->records_, AllocateRegion("offloadd-shard", bytes, resources.pool));
    return {};
  };
  ASSIGN_OR_RETURN(shard->grant_, resources.budget.Admit(bytes + kSessionBytes, "a job", allocate));
  open.SerializeToArray(shard->records_.At<char>(fixed), described);
  shard->record().layout_version = ShardRecord::kLayoutVersion;
  shard->record().epoch = 1;
  shard->accumulating_ = open.accumulate();
  shard->UpdateSummary();
  return shard;
}

Shard::~Shard() {
  if (update_) update_->AwaitAll().IgnoreError();
}

StatusOr<int> Shard::Add(const wire::Add& add) {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  if (std::ssize(extents_) == kMaxExtents) {
    return Invalid("tensors may be added to a job ", kMaxExtents, " times");
  }
  // Room for the commit comes first: by the time it arrives, other ranks may have gone ahead.
  JournalEntry& current = commits_[record().sequence & 1];
  for (JournalEntry& entry : commits_) {
    const int64_t bytes = std::ssize(layout_.tensors) + add.tensors_size() + 64;
    RETURN_IF_ERROR(entry.MakeRoom(bytes, resources_));
    if (&entry == &current) RETURN_IF_ERROR(entry.Store(commit_, resources_));
  }
  ASSIGN_OR_RETURN(auto extent, Extent::Create(add, accumulating_, resources_, layout_));
  extents_.push_back(std::move(extent));
  retractable_ = true;
  LayoutChanged();
  return extents_.back()->exchange().fd();
}

Status Shard::Retract() {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  if (!retractable_) return absl::FailedPreconditionError("there is no new extent to take back");
  extents_.back()->RemoveFrom(layout_);
  extents_.pop_back();
  retractable_ = false;
  LayoutChanged();
  return {};
}

void Shard::LayoutChanged() {
  parameters_ = groups_ = 0;
  for (const Segment& segment : layout_.segments) parameters_ += segment.count;
  for (const Tensor& t : layout_.tensors)
    groups_ = std::max<int64_t>(groups_, t.description->group() + 1);
  prepared_ = false;
  UpdateSummary();
}

StatusOr<char*> Shard::ExchangeRange(int64_t extent, int64_t offset, int64_t size) const {
  if (extent < 0 || extent >= std::ssize(extents_) || offset < 0 || size < 0 ||
      size > kMaxPieceBytes || offset > extents_[extent]->exchange().size() - size) {
    return Invalid("the range lies outside the exchange buffer, or is too long");
  }
  return extents_[extent]->exchange().At<char>(offset);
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

Status Shard::Visit(int64_t segment, int state, int64_t offset, int64_t count, bool modify,
                    Visitor use) {
  if (segment < 0 || segment >= std::ssize(layout_.segments) || state < wire::STATE_MASTER ||
      state > wire::STATE_EXP_AVG_SQ || offset < 0 || count < 0 ||
      offset > layout_.segments[segment].count - count) {
    return Invalid("no such state, segment or range");
  }
  const Segment& s = layout_.segments[segment];
  for (int64_t done = 0; done < count;) {
    const Chunk& chunk = layout_.chunks[s.first_chunk + (offset + done) / Chunk::kElements];
    const int64_t skip = offset + done - chunk.offset;
    const int64_t length = std::min(chunk.count - skip, count - done);
    const auto access = modify ? &Store::Modify : &Store::Read;
    RETURN_IF_ERROR((s.extent->store().*access)(
        {s.store_offset + chunk.offset, chunk.count}, [&](const ChunkState& arrays) {
          use({arrays[state - wire::STATE_MASTER] + skip, static_cast<size_t>(length)}, done);
        }));
    done += length;
  }
  return {};
}

Status Shard::Read(const wire::Read& read, wire::Reply& reply) {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  if (read.count() > kMaxPieceBytes / 4) return Invalid("the range is too long for one read");
  return Visit(read.segment(), read.state(), read.offset(), read.count(), false,
               [&](std::span<float> values, int64_t) {
                 reply.mutable_data()->append(reinterpret_cast<char*>(values.data()),
                                              values.size_bytes());
               });
}

Status Shard::Write(const wire::Write& write, wire::Reply& reply) {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  const auto dtype = static_cast<DType>(write.dtype());
  const int64_t bytes = std::ssize(write.data());
  if (!IsDType(write.dtype()) || bytes % SizeOf(dtype) != 0 || bytes > kMaxPieceBytes) {
    return Invalid("a write needs a known dtype and whole elements, and must not be too long");
  }
  return Visit(write.segment(), write.state(), write.offset(), bytes / SizeOf(dtype), true,
               [&](std::span<float> values, int64_t done) {
                 const char* from = write.data().data() + done * SizeOf(dtype);
                 if (write.merge()) {
                   reply.set_replaced(reply.replaced() +
                                      MergeWeights(from, dtype, std::ssize(values), values.data()));
                 } else {
                   WidenAll(from, dtype, std::ssize(values), values.data());
                 }
               });
}

Status Shard::Count(const wire::Count& count, wire::Reply& reply) {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  if (count.tensor() < -1 || count.tensor() >= std::ssize(layout_.tensors)) {
    return Invalid("there is no tensor ", count.tensor());
  }
  if (count.steps() < 0 || count.steps() > kMaxSteps) {
    return Invalid("a step count cannot be ", count.steps());
  }
  int64_t* steps = count.tensor() < 0 ? record().steps : layout_.tensors[count.tensor()].steps;
  if (count.set()) Publish(steps[record().sequence & 1], count.steps());
  reply.set_steps(steps[record().sequence & 1]);
  if (count.tensor() < 0) UpdateSummary();
  return {};
}

void Shard::UpdateSummary() {
  int64_t bytes = Budget::BytesOf(grant_);
  for (const auto& extent : extents_) bytes += extent->granted_bytes();
  for (const auto& grant : accumulator_grants_) bytes += Budget::BytesOf(grant);
  for (int i = 0; i < 2; ++i) bytes += prepares_[i].granted_bytes() + commits_[i].granted_bytes();
  const int64_t now = record().sequence & 1;
  const std::lock_guard lock(summary_mutex_);
  summary_ = {parameters_,         bytes,
              record().steps[now], record().skipped_steps[now],
              commit_.grad_norm(), summary_.update_seconds};
  if (update_ && update_->seconds() > 0) summary_.update_seconds = update_->seconds();
}

ShardSummary Shard::Summarize() const {
  const std::lock_guard lock(summary_mutex_);
  return summary_;
}

StatusOr<std::vector<TensorSummary>> Shard::Inspect(const std::string& name) {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  std::vector<TensorSummary> found;
  std::vector<int64_t> position(layout_.tensors.size(), -1);
  for (size_t t = 0; t < layout_.tensors.size(); ++t) {
    const Tensor& tensor = layout_.tensors[t];
    if (!name.empty() && name != tensor.description->name()) continue;
    position[t] = std::ssize(found);
    found.push_back({*tensor.description, tensor.steps[record().sequence & 1]});
  }
  for (int64_t s = 0; s < std::ssize(layout_.segments); ++s) {
    const Segment& segment = layout_.segments[s];
    if (position[segment.tensor] < 0) continue;
    TensorSummary& summary = found[position[segment.tensor]];
    summary.elements += segment.count;
    for (int state = 0; state < 3 && !name.empty(); ++state) {
      RETURN_IF_ERROR(Visit(s, wire::STATE_MASTER + state, 0, segment.count, false,
                            [&](std::span<float> values, int64_t) {
                              summary.sum_squares[state] +=
                                  SumSquares(values.data(), DType::kFloat32, std::ssize(values));
                            }));
    }
  }
  return found;
}

}  // namespace offloadd
