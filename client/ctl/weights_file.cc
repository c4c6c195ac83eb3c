#include "client/ctl/weights_file.h"

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"
#include "kernels/move.h"

namespace offloadd {
namespace {

// Takes off what DistributedDataParallel and torch.compile have added to the model's own names.
std::vector<std::string> ModelNames(const std::vector<wire::Tensor>& tensors) {
  constexpr std::string_view kWrapper = "module.";
  std::vector<std::string> names;
  names.reserve(tensors.size());
  for (const wire::Tensor& t : tensors)
    names.push_back(absl::StrReplaceAll(t.name(), {{"_orig_mod.", ""}}));
  if (std::ranges::all_of(names,
                          [&](const std::string& name) { return name.starts_with(kWrapper); })) {
    for (std::string& name : names) name.erase(0, kWrapper.size());
  }
  return names;
}

// Whether the file there may hold something that `entries` would not replace.
bool HoldsMore(const std::string& path, const std::vector<SafetensorsEntry>& entries) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored) || std::filesystem::is_empty(path, ignored))
    return false;
  auto header = nlohmann::json::parse(ReadSafetensorsJson(path).value_or(""), nullptr, false);
  if (!header.is_object()) return true;
  header.erase("__metadata__");
  for (const SafetensorsEntry& entry : entries) header.erase(entry.name);
  return !header.empty();
}

Status SetAside(const std::string& path) {
  std::string aside = path + ".old";
  std::error_code ignored;
  for (int n = 2; std::filesystem::exists(aside, ignored); ++n)
    aside = absl::StrCat(path, ".old", n);
  RETURN_IF_ERROR(Rename(path, aside));
  absl::FPrintF(stderr,
                "offloadctl: warning: the file there had tensors that this export lacks, so it is "
                "now %s. --force would have replaced it\n",
                Quoted(aside));
  return {};
}

}  // namespace

WeightsFile::~WeightsFile() {
  if (file_) Files::Get().Remove(file_->path());
}

Status WeightsFile::Create(const std::string& path, const std::vector<wire::Tensor>& tensors,
                           std::optional<DType> dtype) {
  constexpr const char* kNames[] = {"F32", "BF16", "F16"};
  const std::vector<std::string> names = ModelNames(tensors);
  if (!tensors.empty() && tensors[0].name() == tensors[0].alias()) {
    absl::FPrintF(
        stderr,
        "offloadctl: warning: no model has names like %s: give the optimizer named_parameters()\n",
        Quoted(names[0]));
  }
  std::set<std::string_view> seen;
  for (size_t t = 0; t < tensors.size(); ++t) {
    if (!seen.insert(names[t]).second) {
      return Invalid("several model-parallel ranks have a tensor ", Quoted(names[t]),
                     ": export each with --stage N");
    }
    dtypes_.push_back(dtype.value_or(static_cast<DType>(tensors[t].dtype())));
    entries_.push_back({names[t],
                        kNames[static_cast<int>(dtypes_[t]) - 1],
                        {tensors[t].shape().begin(), tensors[t].shape().end()}});
  }
  ASSIGN_OR_RETURN(const std::string header, LayOutSafetensors(entries_));
  written_ = std::ssize(header);
  total_ = entries_.empty() ? written_ : entries_.back().end;
  path_ = path.ends_with(".safetensors")
              ? path
              : (std::filesystem::path(path) / "model.safetensors").string();
  RETURN_IF_ERROR(MakeFolders(std::filesystem::path(path_).parent_path()).status());
  ASSIGN_OR_RETURN(file_, File::Create(absl::StrCat(path_, ".", getpid(), ".partial")));
  return file_->Write(header, 0);
}

Status WeightsFile::Write(int64_t tensor, int64_t offset, const char* floats, int64_t count) {
  const int64_t size = SizeOf(dtypes_[tensor]);
  const int64_t at = entries_[tensor].begin + offset * size;
  narrowed_.resize(count * size);
  MoveOnHost({floats, narrowed_.data(), count}, DType::kFloat32, dtypes_[tensor]);
  RETURN_IF_ERROR(file_->Write(narrowed_, at));
  written_ += count * size;
  ShowProgress(false);
  return cache_.Wrote(*file_, at, count * size);
}

Status WeightsFile::Finish(bool force) {
  if (written_ != total_) return absl::DataLossError("the shards do not make up whole tensors");
  RETURN_IF_ERROR(file_->Sync());
  ShowProgress(true);
  if (!force && HoldsMore(path_, entries_)) RETURN_IF_ERROR(SetAside(path_));
  RETURN_IF_ERROR(Rename(file_->path(), path_));
  file_.reset();
  return SyncFolder(std::filesystem::path(path_).parent_path() / ".");
}

void WeightsFile::ShowProgress(bool last) {
  if (!last && SecondsSince(shown_) < 0.1) return;
  shown_ = Clock::now();
  if (isatty(STDERR_FILENO) == 0) return;
  constexpr int kWidth = 24;
  const double share = static_cast<double>(written_) / static_cast<double>(total_);
  const auto rate = static_cast<int64_t>(static_cast<double>(written_) / SecondsSince(start_));
  absl::FPrintF(stderr, "\r[%-*s] %3d%% of %s, %s/s\033[K%s", kWidth,
                std::string(static_cast<size_t>(share * kWidth), '#'),
                static_cast<int>(share * 100), FormatBytes(total_), FormatBytes(rate),
                last ? "\n" : "");
}

}  // namespace offloadd
