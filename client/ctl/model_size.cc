#include "client/ctl/model_size.h"

#include <filesystem>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"
#include "client/ctl/model_config.h"
#include "client/ctl/output.h"
#include "proto/limits.h"
#include "storage/checkpoint/safetensors.h"
#include "storage/io/files.h"

namespace offloadd {
namespace {

namespace fs = std::filesystem;

// Files do not tell buffers from parameters. These are the common ones.
bool IsBuffer(const std::string& name, const nlohmann::json& entry) {
  const auto dtype = entry.at("dtype").get<std::string>();
  const bool mask = name.ends_with(".bias") && entry.at("shape").size() == 4;
  return mask || (!dtype.starts_with('F') && dtype != "BF16") || name.ends_with("inv_freq") ||
         name.ends_with("running_mean") || name.ends_with("running_var");
}

Status CountFile(const std::string& path, ModelSize& size) {
  ASSIGN_OR_RETURN(const std::string text, ReadSafetensorsJson(path));
  const auto header = nlohmann::json::parse(text);
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__" || IsBuffer(name, entry)) continue;
    double count = 1;
    for (const auto& side : entry.at("shape")) count *= side.get<double>();
    if (!(count >= 0 && count + size.parameters <= kMaxElements))
      return Invalid(Quoted(path), " has an impossible shape");
    size.parameters += static_cast<int64_t>(count);
    size.largest = std::max(size.largest, static_cast<int64_t>(count));
    ++size.tensors;
  }
  return {};
}

StatusOr<std::set<std::string>> FilesOf(const fs::path& path) {
  if (!is_directory(path)) return std::set{path.string()};
  if (exists(path / "model.safetensors")) return FilesOf(path / "model.safetensors");
  std::set<std::string> files;
  if (const fs::path index = path / "model.safetensors.index.json"; exists(index)) {
    ASSIGN_OR_RETURN(const std::string text, ReadWholeFile(index, kMaxSafetensorsHeader));
    const auto json = nlohmann::json::parse(text);
    for (const auto& name : json.at("weight_map")) files.insert(path / name.get<std::string>());
    return files;
  }
  for (const auto& entry : fs::directory_iterator(path)) {
    if (entry.path().extension() == ".safetensors") files.insert(entry.path());
  }
  return files;
}

}  // namespace

StatusOr<ModelSize> ModelSize::OfCount(const std::string& text) {
  std::string digits = absl::StrReplaceAll(absl::AsciiStrToLower(text), {{"_", ""}});
  double unit = 1, number = 0;
  for (const auto& [letter, value] : {std::pair('k', 1e3), {'m', 1e6}, {'b', 1e9}, {'t', 1e12}}) {
    if (digits.ends_with(letter)) unit = value;
  }
  if (unit > 1) digits.pop_back();
  if (unit == 1) std::erase(digits, ',');
  if (absl::SimpleAtod(digits, &number) && number * unit >= 1 && number * unit <= kMaxElements) {
    return ModelSize{std::llround(number * unit)};
  }
  return Invalid(Quoted(text), " is not a count of parameters, such as 7B or 124M");
}

StatusOr<ModelSize> ModelSize::Of(const std::string& text) try {
  if (!fs::exists(text)) {
    auto size = OfCount(text);
    return size.ok() ? size : Invalid(size.status().message(), ", nor a file or a folder here");
  }
  if (text.ends_with(".json")) return SizeOfModelConfig(text);
  ASSIGN_OR_RETURN(const auto files, FilesOf(text));
  const fs::path config = fs::path(text) / "config.json";
  const auto is_there = [](const std::string& file) { return fs::exists(file); };
  if (std::ranges::none_of(files, is_there) && exists(config)) return SizeOfModelConfig(config);
  ModelSize size;
  for (const std::string& file : files) RETURN_IF_ERROR(CountFile(file, size));
  if (size.parameters > 0) return size;
  return Invalid(Quoted(text),
                 " has no floating-point tensors in safetensors files: give a size such as 7B");
} catch (const std::exception& error) {
  return Invalid("cannot read ", Quoted(text), ": ", std::string(error.what()).substr(0, 200));
}

}  // namespace offloadd
