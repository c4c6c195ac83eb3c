// A shard's loads, which replace its state and can be made again if they are cut short.
#include <algorithm>

#include "server/shard/shard.h"

namespace offloadd {

Status Shard::BeginLoad(const wire::BeginLoad& begin) {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  const int64_t folder_bytes = std::ssize(begin.folder());
  if (folder_bytes > kMaxLoadFolderBytes) {
    return Invalid("a load's folder has ", folder_bytes, " bytes; the limit is ",
                   kMaxLoadFolderBytes);
  }
  if (begin.restore_bytes() < 0 || begin.restore_bytes() > kMaxMessageBytes) {
    return Invalid("a load cannot end with a message of ", begin.restore_bytes(), " bytes");
  }
  RETURN_IF_ERROR(AdmitSteps(begin.restore_bytes()));
  RETURN_IF_ERROR(prepares_[now()].MakeRoom(begin.restore_bytes(), resources_));
  // A new record each time, so that one store replaces the folder. kSessionBytes covers it.
  ASSIGN_OR_RETURN(
      KeptRegion load,
      KeptRegion::Create("offloadd-load", sizeof(LoadRecord) + folder_bytes, resources_));
  *load.At<LoadRecord>(0) = {.written = open_load() != nullptr ? open_load()->written : 0,
                             .extents = std::ssize(layout().extents),
                             .folder_bytes = folder_bytes};
  begin.folder().copy(load.At<char>(sizeof(LoadRecord)), folder_bytes);
  Publish(record().since_3.open_load_id, load.id());
  load_ = std::move(load);
  return {};
}

Status Shard::AbandonLoad() {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  if (open_load() != nullptr && open_load()->written != 0) {
    return absl::FailedPreconditionError("a load that has written cannot be abandoned");
  }
  EndLoad();
  return {};
}

Status Shard::Restore(const wire::Restore& restore) {
  ASSIGN_OR_RETURN(const Lock lock, Settle());
  const auto is_count = [](int64_t steps) { return steps >= 0 && steps <= kMaxSteps; };
  if (restore.tensor_steps_size() != std::ssize(layout().tensors) || !is_count(restore.steps()) ||
      !is_count(restore.skipped_steps()) ||
      !std::ranges::all_of(restore.tensor_steps(), is_count)) {
    return Invalid("a restore needs a step count for the job and for each tensor");
  }
  RETURN_IF_ERROR(CheckPrepare(restore.settings(), 0));
  ShardRecord& shard = record();
  const auto bytes = static_cast<int64_t>(restore.settings().ByteSizeLong());
  RETURN_IF_ERROR(AdmitSteps(bytes));
  RETURN_IF_ERROR(prepares_[now()].MakeRoom(bytes, resources_));
  RETURN_IF_ERROR(commits_[now()].MakeRoom(0, resources_));
  NoteLoadWrites();
  Publish(shard.overwritten, shard.sequence + 1);
  Publish(shard.prepared, 0);
  commit_.Clear();
  NoteSettings(restore.settings());
  gradient_squares_.clear();
  history_->ForgetLastSkipped();
  RETURN_IF_ERROR(prepares_[now()].Store(restore.settings(), resources_));
  RETURN_IF_ERROR(commits_[now()].Store(commit_, resources_));
  for (int t = 0; t < restore.tensor_steps_size(); ++t) {
    layout().tensors[t].steps[now()] = restore.tensor_steps(t);
  }
  shard.steps[now()] = restore.steps();
  shard.skipped_steps[now()] = restore.skipped_steps();
  shard.used_extents[now()] = std::ssize(layout().extents);
  shard.merged = 0;
  shard.restored = 1;
  shard.since_3.last_load = static_cast<int64_t>(restore.load_id());
  shard.since_3.left_cleanly = 0;
  ++shard.writes;
  Publish(shard.overwritten, 0);
  EndLoad();
  UpdateSummary();
  return {};
}

Status Shard::CheckNoOpenLoad() const {
  if (open_load() == nullptr) return {};
  return absl::FailedPreconditionError("a load of the job's state has begun and not ended");
}

void Shard::NoteLoadWrites() {
  if (open_load() != nullptr) Publish(open_load()->written, 1);
}

void Shard::EndLoad() {
  Publish(record().since_3.open_load_id, 0);
  load_ = {};
}

}  // namespace offloadd
