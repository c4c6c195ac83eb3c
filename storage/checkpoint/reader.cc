#include "storage/checkpoint/reader.h"

#include <algorithm>

#include "base/text.h"
#include "kernels/state_codec.h"

namespace offloadd {
namespace {

// Each holds a descriptor and a span.
constexpr size_t kMostOpenFiles = 24;

// Only where that is certain. A folder that cannot be searched may hold the newest checkpoint.
bool IsMissing(const std::string& path) {
  return access(path.c_str(), F_OK) != 0 && (errno == ENOENT || errno == ENOTDIR);
}

Status NoSlice(const std::string& path, const SafetensorsEntry& entry) {
  return Damaged(path, Quoted(entry.name.substr(0, 200)) + " is no slice of a listed tensor");
}

}  // namespace

StatusOr<CheckpointReader> CheckpointReader::Open(const std::string& folder,
                                                  std::span<const UpdateRule> rules) {
  const std::string path = folder + "/" + kManifestName;
  if (IsMissing(path)) {
    return Error(kFileError, "there is no checkpoint in ", Quoted(folder), ": ",
                 IsMissing(folder) ? "the folder does not exist"
                                   : absl::StrCat("it has no ", kManifestName));
  }
  ASSIGN_OR_RETURN(std::string text, ReadWholeFile(path, kMaxManifestBytes));
  CheckpointReader reader;
  ASSIGN_OR_RETURN(reader.manifest_, Manifest::Parse(std::move(text), path, rules));
  reader.folder_ = folder;
  return reader;
}

StatusOr<std::string> CheckpointReader::FindNewest(const std::string& folder) {
  if (access(folder.c_str(), F_OK) != 0 && errno == ENOENT) return "";
  ASSIGN_OR_RETURN(std::vector<std::string> names, ListFolder(folder));
  std::ranges::sort(names);
  names.emplace_back();
  std::string newest;
  std::pair<int64_t, int64_t> most;
  for (const std::string& name : names) {
    const std::string candidate = name.empty() ? folder : absl::StrCat(folder, "/", name);
    if (name == "lost+found" || IsMissing(candidate + "/" + kManifestName)) continue;
    const auto reader = Open(candidate);
    if (!reader.ok()) {
      return Error(kFileError, reader.status().message(),
                   ". It may be the newest: move it away to resume without it");
    }
    const std::pair steps(reader->manifest().steps, reader->manifest().skipped_steps);
    if (steps < most) continue;
    most = steps;
    newest = candidate;
  }
  return newest;
}

StatusOr<CheckedReader*> CheckpointReader::ReaderOf(int file, int64_t rank) {
  const auto found = std::ranges::find_if(
      open_, [&](const OpenFile& open) { return open.file == file && open.rank == rank; });
  if (found != open_.end()) {
    open_.splice(open_.begin(), open_, found);
    return &found->reader;
  }
  if (open_.size() == kMostOpenFiles) open_.pop_back();
  const bool extra = file == kExtraFile;
  const RankFiles& files = stage().ranks[rank];
  const std::string path = absl::StrCat(
      folder_, "/", manifest_.folder, "/",
      extra ? ExtraFileName(stage_, rank) : PlaneFileName(schema()[file], stage_, rank));
  ASSIGN_OR_RETURN(CheckedReader reader,
                   CheckedReader::Open(path, extra ? files.extra : files.planes[file]));
  open_.push_front({file, rank, std::move(reader)});
  return &open_.front().reader;
}

StatusOr<std::string> CheckpointReader::HeaderOf(int plane, int64_t rank) {
  ASSIGN_OR_RETURN(CheckedReader* const reader, ReaderOf(plane, rank));
  int64_t length = 0;
  RETURN_IF_ERROR(reader->Read(reinterpret_cast<char*>(&length), 8, 0));
  if (length < 0 ||
      length > std::min(kMaxSafetensorsHeader, stage().ranks[rank].planes[plane].bytes)) {
    return Damaged(reader->path(), "its header is too long");
  }
  std::string json(length, 0);
  RETURN_IF_ERROR(reader->Read(json.data(), length, 8));
  return json;
}

// In the order of the file. Each is a slice, in the plane's encoding.
StatusOr<std::vector<SafetensorsEntry>> CheckpointReader::EntriesOf(int plane, int64_t rank,
                                                                    std::string_view header) {
  ASSIGN_OR_RETURN(const CheckedReader* const reader, ReaderOf(plane, rank));
  auto entries = ParseSafetensors(header, stage().ranks[rank].planes[plane].bytes);
  if (!entries.ok()) return Damaged(reader->path(), std::string(entries.status().message()));
  for (const SafetensorsEntry& entry : *entries) {
    const auto slice = Slice::FromKey(entry.name);
    if (!slice.ok() || entry.dtype != schema()[plane].encoding.name ||
        (slice->end - slice->begin) * schema().BytesIn(plane) != entry.end - entry.begin) {
      return NoSlice(reader->path(), entry);
    }
  }
  return entries;
}

Status CheckpointReader::IndexRank(int64_t rank,
                                   const std::unordered_map<std::string, int64_t>& tensors) {
  ASSIGN_OR_RETURN(const std::string first_header, HeaderOf(0, rank));
  ASSIGN_OR_RETURN(const auto entries, EntriesOf(0, rank, first_header));
  int64_t position = 0;
  for (const SafetensorsEntry& entry : entries) {
    ASSIGN_OR_RETURN(const Slice slice, Slice::FromKey(entry.name));
    if (!tensors.contains(slice.name)) return NoSlice(open_.front().reader.path(), entry);
    const int64_t tensor = tensors.at(slice.name);
    auto selection = Selection::Of(stage().tensors[tensor], slice.ranges);
    if (!selection.ok() || slice.end > selection->size()) {
      return NoSlice(open_.front().reader.path(), entry);
    }
    places_[tensor].push_back({*std::move(selection), slice.begin, slice.end, rank, position});
    position += slice.end - slice.begin;
  }
  starts_[rank][0] = 8 + std::ssize(first_header);
  for (int plane = 1; plane < schema().size(); ++plane) {
    ASSIGN_OR_RETURN(const std::string header, HeaderOf(plane, rank));
    starts_[rank][plane] = 8 + std::ssize(header);
    bool same = header == first_header;  // Parsing is slow, and files of one encoding need none.
    if (schema()[plane].encoding != schema()[0].encoding) {
      ASSIGN_OR_RETURN(const auto others, EntriesOf(plane, rank, header));
      same =
          std::ranges::equal(entries, others, {}, &SafetensorsEntry::name, &SafetensorsEntry::name);
    }
    if (!same) return Damaged(open_.front().reader.path(), "it lists other slices");
  }
  return {};
}

Status CheckpointReader::SelectStage(int64_t index) {
  stage_ = index;
  open_.clear();
  starts_.assign(stage().ranks.size(), {});
  places_.assign(stage().tensors.size(), {});
  std::unordered_map<std::string, int64_t> tensors;
  for (const wire::Tensor& tensor : stage().tensors) tensors.emplace(tensor.name(), tensors.size());
  for (int64_t rank = 0; rank < std::ssize(stage().ranks); ++rank) {
    RETURN_IF_ERROR(IndexRank(rank, tensors));
  }
  for (size_t t = 0; t < places_.size(); ++t) {
    uint64_t mark = 0;
    for (const Place& place : places_[t]) {
      mark += place.selection.Mark(place.begin, place.end - place.begin);
    }
    if (mark != Selection::WholeMark(CheckTensor(stage().tensors[t]).value_or(0))) {
      return Damaged(folder_, "its slices do not make up " + Quoted(stage().tensors[t].name()));
    }
  }
  return {};
}

Status CheckpointReader::Read(int64_t tensor, int plane, int64_t offset, int64_t count, char* to) {
  const int64_t size = schema().BytesIn(plane);
  for (const Place& place : places_[tensor]) {
    const int64_t first = std::max(place.begin, place.selection.CountBefore(offset));
    const int64_t end = std::min(place.end, place.selection.CountBefore(offset + count));
    if (first >= end) continue;
    ASSIGN_OR_RETURN(CheckedReader* const reader, ReaderOf(plane, place.rank));
    const int64_t start =
        starts_[place.rank][plane] + (place.position + first - place.begin) * size;
    const auto read = [&](int64_t done, int64_t at, int64_t length) {
      return reader->Read(to + (at - offset) * size, length * size, start + done * size);
    };
    RETURN_IF_ERROR(place.selection.TryEachRun(first, end - first, read));
  }
  return {};
}

Status CheckpointReader::ReadState(int64_t tensor, int state, int64_t offset, int64_t count,
                                   char* to) {
  const auto [first, end] = PlanesOfState(*stage().rule, state);
  if (schema()[first].encoding == kFloat32Encoding) return Read(tensor, first, offset, count, to);
  std::vector<uint32_t> stored[kMaxPlanes];
  PlanePointers planes = {};
  for (int plane = first; plane < end; ++plane) {
    stored[plane].resize(count);
    planes[plane] = stored[plane].data();
    RETURN_IF_ERROR(Read(tensor, plane, offset, count, static_cast<char*>(planes[plane])));
  }
  DecodeState(*stage().rule, state, planes, count, to);
  return {};
}

Status CheckpointReader::Verify(int64_t tensor, int planes, int64_t offset, int64_t count) {
  constexpr int64_t kStride = 1 << 18;
  for (int plane = 0; plane < planes; ++plane) {
    const auto scratch =
        std::make_unique_for_overwrite<char[]>(schema().BytesIn(plane) * std::min(kStride, count));
    for (int64_t at = 0; at < count; at += kStride) {
      RETURN_IF_ERROR(
          Read(tensor, plane, offset + at, std::min(kStride, count - at), scratch.get()));
    }
  }
  return {};
}

StatusOr<std::string> CheckpointReader::ReadExtra(int64_t rank) {
  std::string extra(stage().ranks[rank].extra.bytes, 0);
  if (extra.empty()) return extra;
  ASSIGN_OR_RETURN(CheckedReader* const reader, ReaderOf(kExtraFile, rank));
  RETURN_IF_ERROR(reader->Read(extra.data(), std::ssize(extra), 0));
  return extra;
}

}  // namespace offloadd
