#include "server/shard/open_load.h"

#include <utility>

namespace offloadd {

Status OpenLoad::Recover() {
  if (id() == 0) return {};
  ASSIGN_OR_RETURN(region_, KeptRegion::Recover(id(), root_.resources()));
  return {};
}

Status OpenLoad::CheckNone() const {
  if (!exists()) return {};
  return absl::FailedPreconditionError("a load of the job's state has begun and not ended");
}

std::string_view OpenLoad::folder() const {
  if (!exists()) return {};
  return {region_.At<char>(sizeof(LoadRecord)), static_cast<size_t>(record().folder_bytes)};
}

Status OpenLoad::Begin(const std::string& folder, int64_t extents) {
  // A new record each time, so that one store replaces the folder. kSessionBytes covers it.
  const int64_t bytes = sizeof(LoadRecord) + folder.size();
  ASSIGN_OR_RETURN(KeptRegion fresh, KeptRegion::Create("offloadd-load", bytes, root_.resources()));
  *fresh.At<LoadRecord>(0) = {
      .written = has_written() ? 1 : 0, .extents = extents, .folder_bytes = std::ssize(folder)};
  folder.copy(fresh.At<char>(sizeof(LoadRecord)), folder.size());
  Publish(id(), fresh.id());
  region_ = std::move(fresh);
  return {};
}

void OpenLoad::NoteWrite() {
  if (exists()) Publish(record().written, 1);
}

void OpenLoad::End() {
  Publish(id(), 0);  // First, so that the record never names a memfd that is gone.
  region_ = {};
}

}  // namespace offloadd
