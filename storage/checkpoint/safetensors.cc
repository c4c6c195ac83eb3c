#include "storage/checkpoint/safetensors.h"

#include <algorithm>

#include "base/handles.h"
#include "base/text.h"
#include "storage/checkpoint/json.h"
#include "storage/io/files.h"

namespace offloadd {
namespace {

// Negative if the dtype is unknown or the size is out of range.
int64_t BytesOf(const SafetensorsEntry& entry) {
  constexpr std::string_view kKnown[] = {"F32", "U32", "BF16", "F16", "U16"};
  if (std::ranges::count(kKnown, entry.dtype) == 0) return -1;
  int64_t bytes = entry.dtype.ends_with("32") ? 4 : 2;
  for (const int64_t size : entry.shape) {
    if (__builtin_mul_overflow(bytes, size, &bytes)) return -1;
  }
  return bytes;
}

std::vector<SafetensorsEntry> EntriesOf(std::string_view json, int64_t file_bytes) {
  const int64_t start = 8 + std::ssize(json);
  const Json header = ParseJson(json);
  std::vector<SafetensorsEntry> entries;
  for (const auto& [name, fields] : header.get_ref<const Json::object_t&>()) {
    if (name == "__metadata__") continue;
    SafetensorsEntry entry = {name, fields.at("dtype").get<std::string>()};
    for (const Json& size : ListOf(fields.at("shape"))) entry.shape.push_back(CountOf(size));
    entry.begin = start + CountOf(fields.at("data_offsets").at(0));
    entry.end = start + CountOf(fields.at("data_offsets").at(1));
    Require(BytesOf(entry) >= 0 && BytesOf(entry) == entry.end - entry.begin,
            "a tensor's dtype, shape and size disagree");
    entries.push_back(std::move(entry));
  }
  std::ranges::sort(entries, {}, [](const auto& e) { return std::pair(e.begin, e.end); });
  int64_t end = start;
  for (const SafetensorsEntry& entry : entries) {
    Require(entry.begin == std::exchange(end, entry.end), "its tensors overlap or leave a gap");
  }
  Require(end == file_bytes, "its tensors do not end where the file does");
  return entries;
}

}  // namespace

StatusOr<std::string> LayOutSafetensors(std::vector<SafetensorsEntry>& entries) {
  // transformers refuses a file that does not say whose layout it has.
  std::string header = R"(________{"__metadata__":{"format":"pt"})";
  int64_t end = 0;
  for (SafetensorsEntry& entry : entries) {
    if (entry.name == "__metadata__") return Invalid("safetensors reserves the name __metadata__");
    entry.begin = end;
    entry.end = end += BytesOf(entry);
    const Json fields = {
        {"dtype", entry.dtype}, {"shape", entry.shape}, {"data_offsets", {entry.begin, entry.end}}};
    absl::StrAppend(&header, ",", Json(entry.name).dump(), ":", fields.dump());
  }
  header += '}';
  header.resize(RoundUp(std::ssize(header), 4096), ' ');
  const int64_t length = std::ssize(header) - 8;
  if (length > kMaxSafetensorsHeader) {
    return Invalid("the tensors' names take ", FormatBytes(length), ", too much for safetensors");
  }
  memcpy(header.data(), &length, 8);
  for (SafetensorsEntry& entry : entries) {
    entry.begin += std::ssize(header);
    entry.end += std::ssize(header);
  }
  return header;
}

StatusOr<std::string> ReadSafetensorsJson(const std::string& path) {
  ASSIGN_OR_RETURN(const File file, File::Open(path));
  int64_t length = 0;
  RETURN_IF_ERROR(
      file.Read(reinterpret_cast<char*>(&length), std::min<int64_t>(8, file.size()), 0));
  if (length < 2 || length > std::min(kMaxSafetensorsHeader, file.size() - 8)) {
    return Invalid(Quoted(path), " is not a safetensors file. If it is a Git LFS pointer, pull it");
  }
  std::string text(length, 0);
  RETURN_IF_ERROR(file.Read(text.data(), length, 8));
  return text;
}

StatusOr<std::vector<SafetensorsEntry>> ParseSafetensors(std::string_view json,
                                                         int64_t file_bytes) {
  try {
    return EntriesOf(json, file_bytes);
  } catch (const std::exception& error) {
    return Invalid(Printable(std::string_view(error.what()).substr(0, 200)));
  }
}

}  // namespace offloadd
