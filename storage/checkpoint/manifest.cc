#include "storage/checkpoint/manifest.h"

#include <algorithm>
#include <charconv>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/text.h"
#include "storage/checkpoint/json.h"
#include "storage/io/checksum.h"

namespace offloadd {
namespace {

constexpr char kExtraKey[] = "extra";
constexpr const char* kDTypes[] = {"float32", "bfloat16", "float16"};
constexpr std::string_view kOpening = R"({"format":"offloadd checkpoint","checksum":")";
constexpr std::string_view kFolderKey = R"("folder":")";
constexpr size_t kDigits = 16;

std::string Hex(uint64_t value) { return absl::StrFormat("%016x", value); }

template <typename T>
bool ParseNumber(std::string_view text, T& value, int base) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base);
  return error == std::errc() && end == text.data() + text.size();
}

Json ToJson(const wire::Prepare& settings) {
  Json groups = Json::array();
  for (const wire::Group& g : settings.groups()) {
    groups.push_back({{"lr", g.lr()},
                      {"betas", {g.beta1(), g.beta2()}},
                      {"eps", g.eps()},
                      {"weight_decay", g.weight_decay()},
                      {"decoupled", g.decoupled()},
                      {"maximize", g.maximize()},
                      {"bias_correction", !g.no_bias_correction()},
                      {"nesterov", g.nesterov()},
                      {"dampening", g.dampening()},
                      {"lr_decay", g.lr_decay()},
                      {"initial_sum", g.initial_sum()}});
  }
  return {{"groups", std::move(groups)},
          {"loss_scale", settings.loss_scale()},
          {"max_grad_norm", settings.max_grad_norm()},
          {"notes", settings.notes()},
          {"edited_tensors", settings.edited_tensors()},
          {"bucket_order", settings.bucket_order()}};
}

wire::Prepare SettingsOf(const Json& json) {
  wire::Prepare settings;
  for (const Json& g : ListOf(json.at("groups"))) {
    wire::Group& group = *settings.add_groups();
    group.set_lr(g.at("lr").get<double>());
    group.set_beta1(g.at("betas").at(0).get<double>());
    group.set_beta2(g.at("betas").at(1).get<double>());
    group.set_eps(g.at("eps").get<double>());
    group.set_weight_decay(g.at("weight_decay").get<double>());
    group.set_decoupled(g.at("decoupled").get<bool>());
    group.set_maximize(g.at("maximize").get<bool>());
    // Version 1 lacks these.
    group.set_no_bias_correction(!g.value("bias_correction", true));
    group.set_nesterov(g.value("nesterov", false));
    group.set_dampening(g.value("dampening", 0.0));
    group.set_lr_decay(g.value("lr_decay", 0.0));
    group.set_initial_sum(g.value("initial_sum", 0.0));
  }
  settings.set_loss_scale(json.at("loss_scale").get<double>());
  settings.set_max_grad_norm(json.at("max_grad_norm").get<double>());
  settings.set_notes(json.at("notes").get<std::string>());
  for (const Json& t : ListOf(json.at("edited_tensors"))) settings.add_edited_tensors(CountOf(t));
  for (const Json& b : ListOf(json.at("bucket_order"))) settings.add_bucket_order(CountOf(b));
  const Status status = CheckPrepare(settings, 0);
  Require(status.ok(), std::string(status.message()));
  return settings;
}

Json ToJson(const wire::Tensor& tensor, int64_t steps) {
  return {{"name", tensor.name()},   {"alias", tensor.alias()},
          {"shape", tensor.shape()}, {"dtype", kDTypes[tensor.dtype() - 1]},
          {"group", tensor.group()}, {"steps", steps}};
}

wire::Tensor TensorOf(const Json& json) {
  wire::Tensor tensor;
  tensor.set_name(json.at("name").get<std::string>());
  tensor.set_alias(json.at("alias").get<std::string>());
  for (const Json& size : ListOf(json.at("shape"))) tensor.add_shape(CountOf(size));
  const auto* dtype = std::ranges::find(kDTypes, json.at("dtype").get<std::string>());
  tensor.set_dtype(static_cast<int>(dtype - kDTypes) + 1);
  tensor.set_slot_dtype(tensor.dtype());
  tensor.set_group(static_cast<int>(CountOf(json.at("group"), kMaxGroups)));
  const Status status = CheckTensor(tensor).status();
  Require(status.ok(), std::string(status.message()));
  return tensor;
}

FileDigest ParseDigest(const Json& json, int64_t most_bytes) {
  const std::string_view text = json.at("checksums").get_ref<const std::string&>();
  FileDigest file;
  file.bytes = CountOf(json.at("bytes"), most_bytes);
  const size_t spans = RoundUp(file.bytes, FileDigest::kSpanBytes) / FileDigest::kSpanBytes;
  Require(text.size() == spans * kDigits, "a file has the wrong number of checksums");
  for (size_t at = 0; at < text.size(); at += kDigits) {
    Require(ParseNumber(text.substr(at, kDigits), file.checksums.emplace_back(), 16),
            "a checksum is not hexadecimal");
  }
  return file;
}

Json ToJson(const RankFiles& files, StateSchema schema) {
  Json json;
  // Releases up to 0.4 want an entry for each of Adam's planes, whatever the rule.
  for (const Plane& plane : kAdamPlanes) json[plane.name] = DigestJson({});
  for (int plane = 0; plane < schema.size(); ++plane) {
    json[schema[plane].name] = DigestJson(files.planes[plane]);
  }
  json[kExtraKey] = DigestJson(files.extra);
  return json;
}

RankFiles FilesOf(const Json& json, StateSchema schema) {
  RankFiles files;
  for (const Plane& plane : schema)
    files.planes.push_back(ParseDigest(json.at(plane.name), kMaxSteps));
  files.extra = ParseDigest(json.at(kExtraKey), kMaxExtraBytes);
  return files;
}

Stage StageOf(const Json& json, std::span<const UpdateRule> rules) {
  Stage stage = {.settings = SettingsOf(json.at("settings"))};
  const auto rule = std::ranges::find_if(rules, [&](const UpdateRule& each) {
    return json.value("optimizer", "Adam") == each.name &&
           json.value("state_format", "fp32") == NameOf(each.format) &&
           json.value("averaged", false) == each.averaged;
  });
  Require(rule != rules.end(), "its optimizer is unknown");
  stage.rule = &*rule;
  std::set<std::string> names;
  for (const Json& tensor : ListOf(json.at("tensors"))) {
    stage.tensors.push_back(TensorOf(tensor));
    stage.tensor_steps.push_back(CountOf(tensor.at("steps")));
    Require(names.insert(stage.tensors.back().name()).second, "two tensors have one name");
  }
  for (const Json& rank : ListOf(json.at("ranks"))) {
    stage.ranks.push_back(FilesOf(rank, rule->schema));
  }
  Require(!stage.ranks.empty(), "a stage has no ranks");
  return stage;
}

}  // namespace

bool Manifest::Seal(std::string& text) {
  if (!text.starts_with(kOpening) || text.size() < kOpening.size() + kDigits) return false;
  const uint64_t checksum = Checksum(std::string_view(text).substr(kOpening.size() + kDigits));
  text.replace(kOpening.size(), kDigits, Hex(checksum));
  return true;
}

// Written piece by piece, so that the keys keep their order and a line holds one tensor or rank.
std::string Manifest::ToString() const {
  const bool is_new = may_have_ranges || std::ranges::any_of(stages, [](const Stage& stage) {
                        return stage.rule->format != StateFormat::kFloat32 || stage.rule->averaged;
                      });
  std::string text =
      absl::StrFormat(R"(%s%016x","version":%d,%s%s","steps":%d,"skipped_steps":%d,"stages":[)",
                      std::string(kOpening), 0, is_new ? kVersion : 2, std::string(kFolderKey),
                      folder, steps, skipped_steps);
  for (const Stage& stage : stages) {
    absl::StrAppend(&text, &stage == stages.data() ? "" : ",", "\n{\"optimizer\":\"",
                    stage.rule->name, "\",");
    if (is_new) {
      absl::StrAppendFormat(&text, R"("state_format":"%s","averaged":%s,)",
                            NameOf(stage.rule->format), stage.rule->averaged ? "true" : "false");
    }
    absl::StrAppend(&text, "\"settings\":", ToJson(stage.settings).dump(), ",\n\"tensors\":[");
    for (size_t t = 0; t < stage.tensors.size(); ++t) {
      absl::StrAppend(&text, t == 0 ? "\n" : ",\n",
                      ToJson(stage.tensors[t], stage.tensor_steps[t]).dump());
    }
    text += "],\n\"ranks\":[";
    for (size_t r = 0; r < stage.ranks.size(); ++r) {
      absl::StrAppend(&text, r == 0 ? "\n" : ",\n",
                      ToJson(stage.ranks[r], stage.rule->schema).dump());
    }
    text += "]}";
  }
  text += "]}\n";
  Seal(text);
  return text;
}

StatusOr<Manifest> Manifest::Parse(std::string text, const std::string& path,
                                   std::span<const UpdateRule> rules) {
  const std::string head = text.substr(0, kHeadBytes);
  if (!Seal(text)) return Damaged(path, "it does not start as a manifest does");
  if (!text.starts_with(head)) return Damaged(path, "it does not match its checksum");
  try {
    const Json json = ParseJson(text);
    const int64_t version = CountOf(json.at("version"));
    if (version > kVersion) {
      return Error(kFileError, Quoted(path), " has format ", version, ": upgrade offloadd");
    }
    Manifest manifest = {json.at("folder").get<std::string>(), CountOf(json.at("steps")),
                         CountOf(json.at("skipped_steps"))};
    manifest.may_have_ranges = version >= 3;
    Require(SaveNumberOf(manifest.folder) > 0, "it names a folder that no save makes");
    for (const Json& stage : ListOf(json.at("stages"))) {
      manifest.stages.push_back(StageOf(stage, rules));
    }
    Require(!manifest.stages.empty(), "it has no stages");
    return manifest;
  } catch (const std::exception& error) {
    return Damaged(path, Printable(std::string_view(error.what()).substr(0, 200)));
  }
}

std::string Manifest::FolderIn(std::string_view head) {
  const size_t key = head.find(kFolderKey);
  if (key == std::string_view::npos) return "";
  head.remove_prefix(key + kFolderKey.size());
  return std::string(head.substr(0, head.find('"')));
}

std::string DataFolderName(int64_t number, uint64_t random) {
  return absl::StrFormat("offloadd-%06d-%016x", number, random);
}

int64_t SaveNumberOf(std::string_view name) {
  constexpr size_t kPrefix = sizeof "offloadd";
  if (name.size() < kPrefix + kDigits + 2) return 0;
  int64_t number = 0;
  uint64_t random = 0;
  const bool parsed =
      ParseNumber(name.substr(kPrefix, name.size() - kPrefix - kDigits - 1), number, 10) &&
      ParseNumber(name.substr(name.size() - kDigits), random, 16);
  return parsed && number > 0 && number < kMaxSteps && name == DataFolderName(number, random)
             ? number
             : 0;
}

std::string PlaneFileName(const Plane& plane, int64_t stage, int64_t rank) {
  return absl::StrFormat("%s-%d-%d.safetensors", plane.name, stage, rank);
}

std::string ExtraFileName(int64_t stage, int64_t rank) {
  return absl::StrFormat("%s-%d-%d.bin", kExtraKey, stage, rank);
}

std::string Slice::Key() const {
  std::string key = name + "[";
  for (size_t i = 0; i < ranges.size(); ++i) {
    absl::StrAppend(&key, ranges[i], i % 3 < 2 ? ":" : i + 1 < ranges.size() ? "," : "|");
  }
  return absl::StrCat(key, begin, ":", end, "]");
}

StatusOr<Slice> Slice::FromKey(const std::string& key) {
  const size_t bracket = std::min(key.rfind('['), key.size());
  Slice slice = {key.substr(0, bracket)};
  std::vector<int64_t>& numbers = slice.ranges;
  for (const std::string& field : std::vector<std::string>(
           absl::StrSplit(key.substr(bracket), absl::ByAnyChar("[:,|]"), absl::SkipEmpty()))) {
    if (!ParseNumber(field, numbers.emplace_back(), 10)) numbers.back() = -1;
  }
  if (numbers.size() % 3 == 2) {
    slice.begin = numbers[numbers.size() - 2];
    slice.end = numbers.back();
    numbers.resize(numbers.size() - 2);
  }
  if (slice.begin >= 0 && slice.begin < slice.end && slice.end <= kMaxElements &&
      slice.Key() == key) {
    return slice;
  }
  return Invalid(Quoted(key.substr(0, 200)), " is not NAME[BEGIN:END]");
}

}  // namespace offloadd
