#include "storage/checkpoint/writer.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <thread>

#include "base/text.h"
#include "storage/checkpoint/safetensors.h"

namespace offloadd {
namespace {

constexpr char kReceipt[] = "receipt-";
constexpr char kFailure[] = "failure-";
// Long enough for a short save to end, and no great loss if its process is suspended.
constexpr Seconds kLockTimeout{2};

void RemoveFolder(const std::string& path) {
  for (const std::string& name : ListFolder(path).value_or(std::vector<std::string>())) {
    Files::Get().Remove(absl::StrCat(path, "/", name));
  }
  Files::Get().Remove(path);
}

StatusOr<std::string> HeaderFor(const std::vector<Slice>& slices, const Encoding& encoding) {
  std::vector<SafetensorsEntry> entries;
  entries.reserve(slices.size());
  for (const Slice& slice : slices) {
    entries.push_back({slice.Key(), std::string(encoding.name), {slice.end - slice.begin}});
  }
  return LayOutSafetensors(entries);
}

}  // namespace

CheckpointWriter::~CheckpointWriter() {
  // Closing would not do: a child forked meanwhile shares the lock.
  if (lock_.valid()) flock(lock_.get(), LOCK_UN);
}

StatusOr<std::string> CheckpointWriter::CommittedName() const {
  const std::string path = folder_ + "/" + kManifestName;
  if (access(path.c_str(), F_OK) != 0 && errno == ENOENT) return "";
  ASSIGN_OR_RETURN(const File file, File::Open(path));
  std::string head(std::min(file.size(), Manifest::kHeadBytes), 0);
  RETURN_IF_ERROR(file.Read(head.data(), std::ssize(head), 0));
  return Manifest::FolderIn(head);
}

StatusOr<std::vector<std::string>> CheckpointWriter::OtherSaves() const {
  ASSIGN_OR_RETURN(std::vector<std::string> names, ListFolder(folder_));
  std::erase_if(names, [&](const auto& name) { return SaveNumberOf(name) == 0 || name == name_; });
  return names;
}

bool CheckpointWriter::IsEarlier(const std::string& name) const {
  return std::pair(SaveNumberOf(name), name) < std::pair(SaveNumberOf(name_), name_);
}

// An earlier save that has written its manifest loses it here. One that has not yet done so will
// see this save's folder in Commit.
Status CheckpointWriter::SupersedeEarlierSaves() const {
  ASSIGN_OR_RETURN(std::vector<std::string> earlier, OtherSaves());
  std::erase_if(earlier, [&](const std::string& name) { return !IsEarlier(name); });
  for (const std::string& name : earlier) {
    const std::string path = absl::StrCat(folder_, "/", name, "/", kManifestName);
    if (Files::Get().Remove(path) != 0 && errno != ENOENT && errno != ENOTDIR)
      return FileError(errno, "remove", path);
  }
  ASSIGN_OR_RETURN(const std::string committed, CommittedName());
  // Those before the committed one stay, in case the commit is not durable.
  for (const std::string& name : earlier) {
    if (SaveNumberOf(name) > SaveNumberOf(committed))
      RemoveFolder(absl::StrCat(folder_, "/", name));
  }
  return {};
}

Status CheckpointWriter::CheckNotSuperseded() const {
  ASSIGN_OR_RETURN(const std::vector<std::string> others, OtherSaves());
  if (std::ranges::all_of(others, [&](const std::string& name) { return IsEarlier(name); }))
    return {};
  return Error(kFileError, "a later save to ", Quoted(folder_), " has taken the place of this one");
}

StatusOr<std::string> CheckpointWriter::Begin() {
  if (!leads()) return "";
  ASSIGN_OR_RETURN(unsynced_folders_, MakeFolders(folder_));
  UniqueFd lock(Files::Get().Open(folder_, O_RDONLY | O_DIRECTORY, 0));
  if (!lock.valid()) return FileError(errno, "open", folder_);
  if (LockFile(lock.get(), std::min(timeout_, kLockTimeout).count())) lock_ = std::move(lock);
  ASSIGN_OR_RETURN(const std::vector<std::string> others, OtherSaves());
  ASSIGN_OR_RETURN(const std::string committed, CommittedName());
  int64_t number = SaveNumberOf(committed);
  for (const std::string& name : others) number = std::max(number, SaveNumberOf(name));
  std::random_device random;
  const std::string name = DataFolderName(number + 1, uint64_t{random()} << 32 | random());
  RETURN_IF_ERROR(MakeFolders(folder_ + "/" + name).status());
  name_ = name;
  if (const Status status = SupersedeEarlierSaves(); !status.ok()) {
    RemoveFolder(PathOf(""));
    return status;
  }
  return name;
}

Status CheckpointWriter::Join(const std::string& name) {
  name_ = name;
  Status status = ListFolder(PathOf("")).status();
  if (status.ok() || leads()) return status;
  return Error(kFileError, status.message(), ". All ranks must save to one folder that they share");
}

Status CheckpointWriter::StartFile(const std::string& name, std::string_view head) {
  ASSIGN_OR_RETURN(File file, File::Create(file_paths_.emplace_back(PathOf(name))));
  return writers_.emplace_back(std::move(file)).Append(head);
}

Status CheckpointWriter::StartFiles(const std::vector<Slice>& slices, StateSchema schema) {
  std::string header;
  for (int plane = 0; plane < schema.size(); ++plane) {
    const Encoding& encoding = schema[plane].encoding;
    if (plane == 0 || encoding != schema[plane - 1].encoding) {
      ASSIGN_OR_RETURN(header, HeaderFor(slices, encoding));
    }
    RETURN_IF_ERROR(
        StartFile(PlaneFileName(schema[plane], position_.stage, position_.rank), header));
  }
  return {};
}

Status CheckpointWriter::FinishFiles(Manifest part, std::string_view extra) {
  RankFiles& files = part.stages[0].ranks.emplace_back();
  files.planes.resize(writers_.size());
  if (!extra.empty())
    RETURN_IF_ERROR(StartFile(ExtraFileName(position_.stage, position_.rank), extra));
  for (size_t i = 0; i < writers_.size(); ++i) {
    FileDigest& digest = i < files.planes.size() ? files.planes[i] : files.extra;
    ASSIGN_OR_RETURN(digest, writers_[i].Finish());
  }
  writers_.clear();
  RETURN_IF_ERROR(SyncFolder(PathOf("")));
  part.folder = name_;
  const std::string receipt = absl::StrCat(kReceipt, position_.stage, "-", position_.rank);
  RETURN_IF_ERROR(WriteWholeFile(PathOf("new-" + receipt), part.ToString()));
  has_receipt_ = true;
  return Rename(PathOf("new-" + receipt), PathOf(receipt));
}

Status CheckpointWriter::Await(const std::string& what, const Ready& ready) const {
  for (const Clock::time_point start = Clock::now(); Clock::now() - start < timeout_;) {
    ASSIGN_OR_RETURN(const auto names, ListFolder(PathOf("")));
    ASSIGN_OR_RETURN(const bool done, ready(names));
    if (done) return {};
    for (const std::string& name : names) {
      if (!name.starts_with(kFailure)) continue;
      const std::string why = ReadWholeFile(PathOf(name), 1 << 16).value_or("");
      return Error(kFileError, "the save to ", Quoted(folder_), " failed on another rank",
                   why.empty() ? "" : ": ", Printable(why));
    }
    if (cancelled_) return Error(kFileError, "the job failed before ", what, " had saved");
    std::this_thread::sleep_for(Seconds(std::clamp(SecondsSince(start) / 16, 0.001, 0.25)));
  }
  return Error(kFileError, "the save to ", Quoted(folder_), " waited ", timeout_.count(), " s for ",
               what);
}

StatusOr<Manifest> CheckpointWriter::CollectReceipts() const {
  Manifest whole;
  for (int64_t stage = 0; stage < std::ssize(position_.stage_sizes); ++stage) {
    for (int64_t rank = 0; rank < position_.stage_sizes[stage]; ++rank) {
      const std::string receipt = absl::StrCat(kReceipt, stage, "-", rank);
      if (access(PathOf(receipt).c_str(), F_OK) != 0) {
        RETURN_IF_ERROR(Await(absl::StrCat("rank ", rank, " of stage ", stage),
                              [&](auto& names) { return std::ranges::count(names, receipt) > 0; }));
      }
      ASSIGN_OR_RETURN(std::string text, ReadWholeFile(PathOf(receipt), kMaxManifestBytes));
      ASSIGN_OR_RETURN(Manifest part, Manifest::Parse(std::move(text), PathOf(receipt), rules_));
      whole.may_have_ranges |= part.may_have_ranges;
      if (whole.stages.empty()) {
        whole = std::move(part);
      } else if (rank == 0) {
        whole.stages.push_back(std::move(part.stages[0]));
      } else {
        whole.stages.back().ranks.push_back(std::move(part.stages[0].ranks[0]));
      }
    }
  }
  return whole;
}

Status CheckpointWriter::Commit() {
  ASSIGN_OR_RETURN(const Manifest manifest, CollectReceipts());
  RETURN_IF_ERROR(WriteWholeFile(PathOf(kManifestName), manifest.ToString()));
  unsynced_folders_.push_back(folder_);  // The data folder's entry comes before the manifest's.
  for (const std::string& folder : unsynced_folders_) RETURN_IF_ERROR(SyncFolder(folder));
  RETURN_IF_ERROR(CheckNotSuperseded());
  renaming_ = true;
  RETURN_IF_ERROR(Rename(PathOf(kManifestName), folder_ + "/" + kManifestName));
  RETURN_IF_ERROR(SyncFolder(folder_));
  for (const std::string& name : ListFolder(PathOf("")).value_or(std::vector<std::string>())) {
    if (name.starts_with(kReceipt)) Files::Get().Remove(PathOf(name));
  }
  for (const std::string& name : OtherSaves().value_or(std::vector<std::string>())) {
    if (IsEarlier(name)) RemoveFolder(absl::StrCat(folder_, "/", name));
  }
  return {};
}

Status CheckpointWriter::AwaitCommit() const {
  RETURN_IF_ERROR(Await("the first rank", [&](const auto& /*names*/) -> StatusOr<bool> {
    ListFolder(folder_).IgnoreError();  // This makes NFS look for a new manifest.
    return CommittedName().value_or("") == name_;
  }));
  return SyncFolder(folder_);
}

// Frees what space it safely can, and tells the others. The next save removes what is left.
void CheckpointWriter::Withdraw(const Status& why) {
  writers_.clear();
  if (name_.empty()) return;
  const bool alone = std::reduce(position_.stage_sizes.begin(), position_.stage_sizes.end()) == 1;
  if (leads() ? !renaming_ : !has_receipt_) {  // So no manifest will ever list this rank's files.
    if (alone) return RemoveFolder(PathOf(""));
    for (const std::string& path : file_paths_) Files::Get().Remove(path);
  }
  WriteWholeFile(PathOf(absl::StrCat(kFailure, position_.stage, "-", position_.rank)),
                 std::string(why.message()))
      .IgnoreError();
}

Status CheckpointWriter::Conclude(const Status& mine) {
  if (mine.ok() && !leads()) return AwaitCommit();
  Status status = mine.ok() ? Commit() : mine;
  if (status.ok()) return status;
  // Missing files are then only the symptom.
  if (status.code() == kFileError && !name_.empty() && access(PathOf("").c_str(), F_OK) != 0 &&
      access(folder_.c_str(), F_OK) == 0) {
    if (Status cause = CheckNotSuperseded(); !cause.ok()) status = std::move(cause);
  }
  Withdraw(status);
  return status;
}

}  // namespace offloadd
