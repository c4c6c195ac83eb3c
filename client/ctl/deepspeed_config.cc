#include "client/ctl/deepspeed_config.h"

#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "base/text.h"
#include "storage/io/files.h"

namespace offloadd {
namespace {

// In lower case, whether or not it is in quotes. It is empty if the config has no such key.
std::string SettingAt(const nlohmann::json& config, const char* path) {
  const nlohmann::json::json_pointer place(path);
  if (!config.contains(place) || config[place].is_null()) return "";
  const nlohmann::json& value = config[place];
  return absl::AsciiStrToLower(value.is_string() ? value.get<std::string>() : value.dump());
}

double NumberAt(const nlohmann::json& config, const char* path) {
  double number = 0;
  return absl::SimpleAtod(SettingAt(config, path), &number) ? number : 0;
}

bool MayBeOn(const nlohmann::json& config, const char* path) {
  const std::string setting = SettingAt(config, path);
  bool is_on = false;
  return setting == "auto" || (absl::SimpleAtob(setting, &is_on) && is_on);
}

bool Accumulates(const nlohmann::json& config, double ranks) {
  constexpr char kPasses[] = "/gradient_accumulation_steps";
  if (!SettingAt(config, kPasses).empty()) return NumberAt(config, kPasses) != 1;
  if (SettingAt(config, "/train_batch_size") == "auto") return true;
  const double micro = NumberAt(config, "/train_micro_batch_size_per_gpu");
  return micro > 0 && NumberAt(config, "/train_batch_size") > micro * ranks;
}

}  // namespace

StatusOr<Command> WithDeepSpeedConfig(Command command) {
  if (!command.Has("config")) return command;
  const std::string path = command.Text("config");
  ASSIGN_OR_RETURN(const std::string text, ReadWholeFile(path, 16 << 20));
  const auto config = nlohmann::json::parse(text, nullptr, false, /*ignore_comments=*/true);
  if (!config.is_object()) {
    return Invalid(Quoted(path), " is not a JSON object in UTF-8. Trailing commas are not allowed");
  }
  if (config.contains("model_type")) {
    return Invalid(Quoted(path), " describes a model: give it as MODEL, and not as --config");
  }
  const auto imply = [&](const char* flag, const std::string& value = "") {
    command.flags.try_emplace(flag, 1, value);
  };
  const bool is_half = MayBeOn(config, "/bf16/enabled") || MayBeOn(config, "/bfloat16/enabled") ||
                       MayBeOn(config, "/fp16/enabled");
  imply("dtype", is_half ? "bfloat16" : "float32");
  if (NumberAt(config, "/zero_optimization/stage") == 3) imply("sharded");
  if (SettingAt(config, "/zero_optimization/offload_optimizer/device") == "nvme")
    imply("storage", "nvme");
  if (const std::string rule = SettingAt(config, "/optimizer/type");
      !rule.empty() && !command.Has("optimizer")) {
    imply("optimizer", rule);
    if (!command.Rule().ok())
      return Invalid("offloadd lacks the config's optimizer ", Quoted(rule));
  }
  if (SettingAt(config, "/communication_data_type").ends_with("32") && !command.Has("sharded"))
    imply("fp32-gradients");
  if (command.Has("sharded")) {
    const std::string place = SettingAt(config, "/zero_optimization/offload_param/device");
    if (place == "cpu" || place == "nvme") imply("weights-on", place);
  }
  if (const std::string format = SettingAt(config, "/offloadd/state_format"); !format.empty())
    imply("state-format", format);
  if (MayBeOn(config, "/bf16/bf16_optimizer_states")) imply("state-format", "bf16");
  if (!SettingAt(config, "/offloadd/average_decay").empty()) imply("average");
  if (SettingAt(config, "/offloadd/early_update") == "true") imply("early-update");
  if (const double passes = NumberAt(config, "/gradient_accumulation_steps"); passes > 1)
    imply("passes", absl::StrCat(passes));
  ASSIGN_OR_RETURN(const int ranks, command.Number("ranks", 1, 1));
  ASSIGN_OR_RETURN(const int nodes, command.Number("nodes", 1, 1));
  if (Accumulates(config, 1.0 * ranks * nodes)) imply("accumulate");
  return command;
}

}  // namespace offloadd
