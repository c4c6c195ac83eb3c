#include "storage/checkpoint/records.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "base/text.h"
#include "storage/checkpoint/json.h"
#include "storage/checkpoint/reader.h"
#include "storage/io/checksum.h"

namespace offloadd {
namespace {

constexpr char kLatest[] = "/latest";
constexpr char kLatestRecord[] = "/offloadd-latest.json";
constexpr char kPointer[] = "/offloadd-engine.json";
constexpr char kTrainerRecord[] = "/offloadd-trainer.json";
constexpr char kTrainerState[] = "/trainer_state.json";
constexpr size_t kSealBytes = sizeof R"({"checksum":"0123456789abcdef",)" - 1;

// A file that cannot be looked for counts, so that reading it says why.
bool Exists(const std::string& path) {
  return access(path.c_str(), F_OK) == 0 || (errno != ENOENT && errno != ENOTDIR);
}

template <typename T, typename Use>
StatusOr<T> WithJson(const std::string& path, std::string_view text, Use use) {
  try {
    return use(ParseJson(text));
  } catch (const std::exception& error) {
    return Damaged(path, Printable(std::string_view(error.what()).substr(0, 200)));
  }
}

// What a cut end or one damaged byte could make of `written`.
bool LooksDamaged(std::string_view found, std::string_view written) {
  if (found.size() != written.size()) return written.starts_with(found);
  return std::inner_product(found.begin(), found.end(), written.begin(), 0, std::plus(),
                            std::not_equal_to()) == 1;
}

// Scripts and people write `latest` too, to go back to an earlier tag, and that is no damage.
Status CheckLatest(const std::string& folder, const std::string& found) {
  const std::string path = folder + kLatestRecord;
  if (!Exists(path)) return {};
  const auto text = ReadRecord(path, 1);
  if (!text.ok()) return Error(kFileError, text.status().message(), ". Remove it to go on without");
  const auto list = [](const Json& json) {
    std::vector<std::string> tags;
    for (const Json& tag : ListOf(json.at("tags")))
      tags.push_back(absl::HexStringToBytes(tag.get<std::string>()));
    return tags;
  };
  ASSIGN_OR_RETURN(const auto tags, WithJson<std::vector<std::string>>(path, *text, list));
  if (std::ranges::count(tags, found) > 0) return {};
  for (const std::string& tag : tags) {
    if (!LooksDamaged(found, tag)) continue;
    return Damaged(folder + kLatest,
                   absl::StrCat("it says ", Quoted(found), ", but ", Quoted(tag),
                                " was saved. If you changed it yourself, remove ", Quoted(path)));
  }
  return {};
}

StatusOr<std::string> DataFolderOf(const std::string& tagged) {
  ASSIGN_OR_RETURN(const std::string pointer, ReadPointer(tagged));
  if (pointer.empty()) {
    return Error(kFileError, Quoted(tagged), " is not a checkpoint of offloadd's. If it is ",
                 "DeepSpeed's, load it into an engine and save it");
  }
  std::string data = tagged + "/" + ParseJson(pointer).at("folder").get<std::string>();
  if (Exists(data + "/" + kManifestName) || !Exists(data)) return data;
  return Error(kFileError, Quoted(tagged), " has no optimizer's state. Its weights are in ",
               Quoted(data + "/model-0"));
}

// Of the folders "checkpoint-STEP" in Trainer's output folder.
StatusOr<std::string> LastFinished(const std::string& folder) {
  constexpr std::string_view kPrefix = "checkpoint-";
  std::map<int64_t, std::string, std::greater<>> by_step;
  for (const std::string& name : ListFolder(folder).value_or(std::vector<std::string>())) {
    int64_t step = 0;
    if (name.starts_with(kPrefix) && absl::SimpleAtoi(name.substr(kPrefix.size()), &step))
      by_step[step] = absl::StrCat(folder, "/", name);
  }
  for (const auto& [step, path] : by_step) {
    ASSIGN_OR_RETURN(const bool finished, TrainerFinished(path));
    if (finished) return path;
  }
  return "";
}

}  // namespace

std::string SealRecord(std::string_view object) {
  object.remove_prefix(std::min<size_t>(object.size(), 1));
  return absl::StrFormat(R"({"checksum":"%016x",%s)", Checksum(object), std::string(object));
}

StatusOr<std::string> ReadRecord(const std::string& path, int64_t newest) {
  ASSIGN_OR_RETURN(std::string text, ReadWholeFile(path, kMaxManifestBytes));
  if (text.size() < kSealBytes || SealRecord(std::string_view(text).substr(kSealBytes - 1)) != text)
    return Damaged(path, "it does not match its checksum");
  ASSIGN_OR_RETURN(const int64_t version, WithJson<int64_t>(path, text, [](const Json& json) {
                     return CountOf(json.at("version"));
                   }));
  if (version <= newest) return text;
  return Error(kFileError, Quoted(path), " has format ", version, ": upgrade offloadd");
}

std::string DigestToJson(const FileDigest& digest) { return DigestJson(digest).dump(); }

Status CheckFile(const std::string& path, std::string_view digest_json) {
  ASSIGN_OR_RETURN(const File file, File::Open(path));
  ASSIGN_OR_RETURN(const FileDigest found, DigestOf(file));
  const auto compare = [&](const Json& saved) {
    const int64_t bytes = CountOf(saved.at("bytes"));
    Require(found.bytes == bytes, absl::StrCat("it has ", found.bytes, " bytes, not ", bytes));
    Require(DigestJson(found) == saved, "it does not match its checksums");
    return true;
  };
  return WithJson<bool>(path, digest_json, compare).status();
}

StatusOr<std::string> LatestTag(const std::string& folder) {
  const std::string path = folder + kLatest;
  if (!Exists(path)) return "";
  ASSIGN_OR_RETURN(std::string tag, ReadWholeFile(path, 1 << 16));
  RETURN_IF_ERROR(CheckLatest(folder, tag));
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  if (tag.starts_with(kByteOrderMark)) tag.erase(0, kByteOrderMark.size());
  if (tag.find('\0') != std::string::npos) return Damaged(path, "it is not text");
  absl::StripAsciiWhitespace(&tag);
  if (tag.empty()) return Damaged(path, "it is empty");
  if (Exists(tag.starts_with('/') ? tag : folder + "/" + tag)) return tag;
  return Error(kFileError, Quoted(path), " names ", Quoted(tag), ", which does not exist");
}

StatusOr<std::string> ReadPointer(const std::string& tagged) {
  const std::string path = tagged + kPointer;
  if (!Exists(path)) return "";
  ASSIGN_OR_RETURN(std::string text, ReadWholeFile(path, kMaxManifestBytes));
  if (!text.starts_with(R"({"version": 1,)")) {  // That one has no checksum.
    ASSIGN_OR_RETURN(text, ReadRecord(path, 2));
  }
  return WithJson<std::string>(path, text, [&](const Json& json) {
    constexpr std::string_view kPrefix = "engine-";
    const auto name = json.at("folder").get<std::string>();
    Require(name.size() == kPrefix.size() + 16 && name.starts_with(kPrefix) &&
                name.find_first_not_of("0123456789abcdef", kPrefix.size()) == std::string::npos,
            "it names a folder that no save makes");
    return text;
  });
}

StatusOr<bool> TrainerFinished(const std::string& folder) {
  const std::string path = folder + kTrainerRecord;
  if (!Exists(path)) return Exists(folder + kTrainerState);  // The stock Trainer writes that last.
  ASSIGN_OR_RETURN(const std::string text, ReadRecord(path, 1));
  return WithJson<bool>(path, text, [](const Json& json) { return json.contains("files"); });
}

bool IsCheckpoint(const std::string& folder) {
  return Exists(folder + "/" + kManifestName) || Exists(folder + kPointer) ||
         Exists(folder + kTrainerRecord);
}

StatusOr<std::string> FindCheckpoint(const std::string& folder) {
  if (Exists(folder + "/" + kManifestName)) return folder;
  if (Exists(folder + kPointer)) return DataFolderOf(folder);
  const bool is_trainers = Exists(folder + kTrainerRecord);
  if (is_trainers) {
    ASSIGN_OR_RETURN(const bool finished, TrainerFinished(folder));
    if (!finished) return Error(kFileError, "the save to ", Quoted(folder), " did not finish");
  }
  ASSIGN_OR_RETURN(const std::string tag, LatestTag(folder));
  if (!tag.empty()) return DataFolderOf(tag.starts_with('/') ? tag : folder + "/" + tag);
  if (is_trainers) {
    return Error(kFileError, Quoted(folder),
                 " has no optimizer's state. Its model files are whole weights already");
  }
  ASSIGN_OR_RETURN(const std::string last, LastFinished(folder));
  return last.empty() ? CheckpointReader::FindNewest(folder) : FindCheckpoint(last);
}

}  // namespace offloadd
