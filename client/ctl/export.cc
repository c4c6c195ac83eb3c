#include "client/ctl/export.h"

#include <algorithm>
#include <filesystem>
#include <map>

#include "client/ctl/daemon_group.h"
#include "client/ctl/weights_file.h"
#include "client/transport/shard_reader.h"
#include "proto/limits.h"
#include "storage/checkpoint/reader.h"
#include "storage/checkpoint/records.h"

namespace offloadd {
namespace {

StatusOr<std::pair<int, int>> StagesOf(const ExportOptions& options, int count) {
  if (!options.stage) return std::pair(0, count);
  if (*options.stage >= count) return Invalid("--stage must be below ", count);
  return std::pair(*options.stage, *options.stage + 1);
}

Status NoAverage(const char* source) {
  return Invalid("the ", source,
                 " has no moving average, since its optimizer had no average_decay");
}

StatusOr<int64_t> FromCheckpoint(const ExportOptions& options, WeightsFile& file) {
  ASSIGN_OR_RETURN(const std::string folder, FindCheckpoint(options.source));
  ASSIGN_OR_RETURN(CheckpointReader reader,
                   CheckpointReader::Open(folder.empty() ? options.source : folder));
  const std::vector<Stage>& stages = reader.manifest().stages;
  ASSIGN_OR_RETURN(const auto chosen, StagesOf(options, static_cast<int>(stages.size())));
  std::vector<wire::Tensor> tensors;
  for (int s = chosen.first; s < chosen.second; ++s) {
    if (options.average && !stages[s].rule->averaged) return NoAverage("checkpoint");
    RETURN_IF_ERROR(reader.SelectStage(s));  // This vouches for the shapes.
    tensors.insert(tensors.end(), stages[s].tensors.begin(), stages[s].tensors.end());
  }
  RETURN_IF_ERROR(file.Create(options.target, tensors, options.dtype));
  std::vector<char> floats(kMaxFetchElements * 4);
  for (int64_t s = chosen.first, first = 0; s < chosen.second;
       first += std::ssize(stages[s++].tensors)) {
    RETURN_IF_ERROR(reader.SelectStage(s));
    for (int64_t t = 0; t < std::ssize(stages[s].tensors); ++t) {
      ASSIGN_OR_RETURN(const int64_t elements, CheckTensor(stages[s].tensors[t]));
      for (int64_t at = 0; at < elements; at += kMaxFetchElements) {
        const int64_t count = std::min(kMaxFetchElements, elements - at);
        RETURN_IF_ERROR(reader.ReadState(t, options.average ? stages[s].rule->states.size() - 1 : 0,
                                         at, count, floats.data()));
        RETURN_IF_ERROR(file.Write(first + t, at, floats.data(), count));
      }
    }
  }
  return reader.manifest().steps;
}

struct LiveShard {
  Status TakeLease() {
    reader = {};
    ASSIGN_OR_RETURN(reader, ShardReader::Open(address, which, kReadTimeout));
    return {};
  }

  // Copies the next values into the file. Returns whether there are more.
  StatusOr<bool> CopySome(WeightsFile& file, bool average) {
    if (segment == layout.segments_size()) return false;
    ASSIGN_OR_RETURN(std::string_view values, reader.NextWeights(average));
    if (values.empty()) return absl::DataLossError("a shard ended early");
    while (!values.empty() && segment < layout.segments_size()) {
      const wire::Segment& s = layout.segments(segment);
      const int64_t count = std::min(s.count() - done, std::ssize(values) / 4);
      const auto write = [&](int64_t at, int64_t place, int64_t length) {
        return file.Write(first_tensor + s.tensor(), place, values.data() + at * 4, length);
      };
      RETURN_IF_ERROR(Selection::Of(layout.tensors(static_cast<int>(s.tensor())), s)
                          .TryEachRun(s.offset() + done, count, write));
      values.remove_prefix(count * 4);
      done = (done + count) % s.count();
      segment += done == 0 ? 1 : 0;
    }
    if (segment == layout.segments_size()) reader = {};
    return true;
  }

  Address address;
  wire::Open which;
  ShardReader reader;
  wire::Add layout;
  int64_t first_tensor = 0;  // In the file.
  int segment = 0;
  int64_t done = 0;  // Of that segment.
};

using LiveShards = std::map<std::pair<int, int>, LiveShard>;  // By stage and rank.

StatusOr<LiveShards> FindShards(const ExportOptions& options) {
  LiveShards shards;
  ASSIGN_OR_RETURN(const DaemonGroup daemons, DaemonGroup::Find(options.addresses));
  ASSIGN_OR_RETURN(const v1::Job job, daemons.FindJob(options.source, kSafeIdStart));
  for (const v1::Shard& shard : job.shards()) {
    if (options.stage.value_or(shard.model_parallel_rank()) != shard.model_parallel_rank())
      continue;
    LiveShard& live = shards[{shard.model_parallel_rank(), shard.rank()}];
    live.address = daemons.DaemonOf(shard).address();
    live.which.set_job_id(strtoull(job.id().c_str(), nullptr, 16));
    live.which.set_rank(shard.rank());
    live.which.set_model_parallel_rank(shard.model_parallel_rank());
  }
  if (shards.empty()) return Invalid("these daemons hold no shard of that stage");
  return shards;
}

// A lease holds its shard's next update, and so the job. Shards that lag are one commit behind.
StatusOr<int64_t> LeaseOneStep(const ExportOptions& options, LiveShards& shards) {
  for (auto& [position, shard] : shards) RETURN_IF_ERROR(shard.TakeLease());
  const wire::Open job = shards.begin()->second.reader.progress().open();
  if (options.average && !job.averaged()) return NoAverage("job");
  ASSIGN_OR_RETURN(const auto stages, StagesOf(options, std::max(job.model_parallel_size(), 1)));
  for (int stage = stages.first; stage < stages.second; ++stage) {
    for (int rank = 0; rank < job.world_size(); ++rank) {
      if (shards.contains({stage, rank})) continue;
      return Invalid("rank ", rank, " of stage ", stage,
                     " is on another daemon: give --address for each of the job's");
    }
  }
  const auto sequence = [](const auto& entry) { return entry.second.reader.progress().sequence(); };
  for (const Clock::time_point start = Clock::now();; usleep(1000)) {
    const auto [behind, ahead] = std::ranges::minmax_element(shards, {}, sequence);
    if (sequence(*behind) == sequence(*ahead)) break;
    if (SecondsSince(start) > 20) {
      return absl::FailedPreconditionError(
          "the shards are at different steps: resume the job first");
    }
    RETURN_IF_ERROR(behind->second.TakeLease());
  }
  for (const auto& [position, shard] : shards) {
    const wire::ShardProgress& progress = shard.reader.progress();
    if (!progress.has_state()) return absl::FailedPreconditionError("the job has not stepped yet");
    if (!progress.damage().empty())
      return absl::FailedPreconditionError("the job cannot be read: " + progress.damage());
  }
  return shards.begin()->second.reader.progress().steps();
}

StatusOr<int64_t> FromJob(const ExportOptions& options, LiveShards shards, WeightsFile& file) {
  ASSIGN_OR_RETURN(const int64_t step, LeaseOneStep(options, shards));
  std::vector<wire::Tensor> tensors;
  int64_t first = 0;
  for (auto& [position, shard] : shards) {
    std::vector<int64_t> steps;
    RETURN_IF_ERROR(shard.reader.Describe(shard.layout, steps));
    const auto& listed = shard.layout.tensors();
    if (position.second == 0) {
      first = std::ssize(tensors);
      tensors.insert(tensors.end(), listed.begin(), listed.end());
    }
    if (first + listed.size() != std::ssize(tensors))
      return absl::DataLossError("the shards' tensors differ");
    shard.first_tensor = first;
  }
  RETURN_IF_ERROR(file.Create(options.target, tensors, options.dtype));
  // In turns, since a reader that stands still is failed.
  for (bool more = true; std::exchange(more, false);) {
    for (auto& [position, shard] : shards) {
      ASSIGN_OR_RETURN(const bool copied, shard.CopySome(file, options.average));
      more |= copied;
    }
  }
  return step;
}

}  // namespace

StatusOr<Exported> Export(const ExportOptions& options) {
  std::error_code ignored;
  const std::filesystem::path source = options.source;
  StatusOr<LiveShards> shards = absl::NotFoundError("");
  // A job may have the name of a folder that holds its older checkpoints, and is then meant.
  if (!IsCheckpoint(options.source)) {
    shards = FindShards(options);
    const bool is_path = exists(source, ignored) || source.has_parent_path();
    if (!shards.ok() && !is_path) return shards.status();
  }
  WeightsFile file;
  const bool live = shards.ok();
  ASSIGN_OR_RETURN(const int64_t step, live ? FromJob(options, *std::move(shards), file)
                                            : FromCheckpoint(options, file));
  RETURN_IF_ERROR(file.Finish(options.force));
  return Exported{file.path(), live, step, file.tensors(), file.bytes()};
}

}  // namespace offloadd
