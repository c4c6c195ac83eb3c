#include "client/ctl/command.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "proto/limits.h"

namespace offloadd {
namespace {

// One command, as its help shows it.
struct Form {
  std::string name, words, help;
  size_t least_words, most_words;
  std::vector<Flag> flags;
};

// As --optimizer takes them.
std::vector<std::string> RuleNames() {
  std::vector<std::string> names;
  names.reserve(kUpdateRules.size());
  for (const UpdateRule& rule : kUpdateRules) names.push_back(absl::AsciiStrToLower(rule.name));
  return names;
}

std::vector<Flag> PlanFlags() {
  const std::vector<std::string> rules = RuleNames();
  return {{"config", "FILE", "a DeepSpeed config, which gives the other flags their defaults"},
          {"dtype", "DTYPE", "of the weights (default: bfloat16)"},
          {"trainable", "SIZE", "if only so many parameters train, as with LoRA"},
          {"optimizer", "NAME",
           absl::StrCat(absl::StrJoin(rules.begin(), rules.end() - 1, ", "), " or ", rules.back(),
                        " (default: adam)")},
          {"state-format", "FORMAT", "fp32, bf16 or compact (default: fp32)"},
          {"average", "", "the optimizer has an average_decay"},
          {"early-update", "", "early_update is true, so its memory is required"},
          {"fp32-gradients", "", "gradients are reduced and sent in fp32, as with reduce_dtype"},
          {"accumulate", "", "a step has several backward passes"},
          {"storage", "STORAGE", "ram, nvme or auto (default: ram)"},
          {"ranks", "N", "data-parallel ranks on each node (default: 1)"},
          {"nodes", "N", "(default: 1)"},
          {"sharded", "", "the weights are sharded too, as at stage 3"},
          {"copies", "N", "of each sharded weight, as HSDP's replicas hold (default: 1)"},
          {"weights-on", "DEVICE", "gpu, or with offload_param cpu or nvme (default: gpu)"},
          {"memory", "SIZE", "the RAM there is (default: the daemon's, or else this machine's)"},
          {"nvme-dir", "DIR", "where NVMe state would go (default: the daemon's folder)"},
          {"gpu-memory", "SIZE", "of each GPU"},
          {"tokens", "N", "in a step on each GPU; with it, plan says how busy the GPU will be"},
          {"passes", "N", "the backward passes that those are split into (default: 1)"},
          {"tflops", "N", "what a GPU sustains (default: 400)"},
          {"bandwidth", "SIZE", "of a node's RAM, in each second (default: 100GB)"}};
}

std::vector<Form> Forms() {
  return {
      {"status", "", "the daemon's version, threads and memory", 0, 0},
      {"jobs", "", "a line for each shard of each job", 0, 0},
      {"top",
       " [JOB]",
       "a live view of steps, norms and update times; q ends it",
       0,
       1,
       {{"interval", "SECONDS", "between frames (default: 1)"},
        {"once", "", "print one frame, as it does when the output is not a terminal"}}},
      {"inspect",
       " [JOB [PATTERN]...]",
       "a job's settings and tensors, with the norms of gradient and update.\n"
       "For names or patterns such as '*.attn.*', those of the state too",
       0,
       17,
       {{"histogram", "", "how the state's magnitudes are spread"},
        {"slice", "STATE:BEGIN:END",
         "one tensor's values, such as exp_avg:0:10, or master for all"},
        {"stage", "N", "the slice's model-parallel rank"}}},
      {"export",
       " SOURCE TARGET",
       "write the whole weights of a JOB, or of the latest checkpoint in a folder\n"
       "that an optimizer, an engine or Trainer has saved to, to\n"
       "TARGET/model.safetensors, or to TARGET if it ends in .safetensors",
       2,
       2,
       {{"dtype", "DTYPE", "float32, bfloat16 or float16 (default: the model's)"},
        {"average", "", "the moving average, in place of the master weights"},
        {"stage", "N", "only those of one model-parallel rank"},
        {"force", "", "replace a file that has other tensors, and do not keep it as FILE.old"}}},
      {"drop", " JOB", "free a job's state", 1, 1, {{"force", "", "even if it has a trainer"}}},
      {"plan", " MODEL",
       "what a size such as 7B, a model's folder or its config.json needs in\n"
       "RAM, NVMe and GPU memory on each node; exits with 1 if it does not fit",
       1, 1, PlanFlags()},
      {"doctor", "",
       "check this machine and the daemon, run a few steps against a reference,\n"
       "and say what to change; exits with 1 if something fails",
       0, 0},
  };
}

// Earlier releases let any command have the last three, so the help lists only the others.
std::vector<Flag> CommonFlags() {
  return {{"address", "ADDRESS",
           "unix:PATH or HOST:PORT (default: OFFLOADD_ADDRESS, then the system's\n"
           "daemon, then the one that your trainer started). Repeat it for each\n"
           "daemon that holds a part of the job"},
          {"json", "", "print JSON"},
          {"force"},
          {"dtype", "DTYPE"},
          {"stage", "N"}};
}

std::string HelpFor(std::span<const Form> forms) {
  constexpr size_t kColumn = 26;
  std::string help =
      "Usage: offloadctl [--address ADDRESS]... COMMAND [--json]\n\n"
      "Inspects and manages offloadd.\n\nCommands:\n";
  for (const Form& form : forms) {
    absl::StrAppend(&help, DescribeTerm(form.name + form.words, form.help, 2, kColumn),
                    DescribeFlags(form.flags, 6, kColumn));
  }
  return absl::StrCat(
      help,
      "\nJOB is a name, an id or the start of an id (4 characters or more for drop and export). "
      "inspect\nneeds none if there is one job.\n\nOptions:\n",
      DescribeFlags(CommonFlags(), 2, kColumn),
      DescribeTerm("--help, --version", "print this, or the version", 2, kColumn));
}

Status CheckAgainst(const Form& form, const Command& command) {
  const std::string see = absl::StrCat(": see offloadctl ", form.name, " --help");
  if (command.words.size() > form.most_words)
    return Invalid("unexpected argument ", Quoted(command.words.back()), see);
  if (command.words.size() < form.least_words ||
      (form.least_words > 0 && std::ranges::count(command.words, "") > 0)) {
    return Invalid(form.name, " needs more arguments", see);
  }
  if (command.name == "plan" && command.Has("stage"))
    return Invalid("plan takes no --stage: give --sharded for stage 3, and nothing for 1 or 2");
  for (const auto& [flag, values] : command.flags) {
    if (std::ranges::count(CommonFlags(), flag, &Flag::name) == 0 &&
        std::ranges::count(form.flags, flag, &Flag::name) == 0) {
      return Invalid(form.name, " takes no --", flag, see);
    }
  }
  return {};
}

}  // namespace

StatusOr<Command> Command::Parse(int argc, char** argv) {
  // Flags may come before the command, so all commands' flags are parsed, and checked afterwards.
  const std::vector<Form> forms = Forms();
  std::vector<Flag> flags = CommonFlags();
  for (const Form& form : forms) flags.insert(flags.end(), form.flags.begin(), form.flags.end());
  StatusOr<Arguments> given = ParseArguments(flags, argc, argv);
  if (!given.ok()) return Invalid(given.status().message(), "; see offloadctl --help");
  Command command = {*std::move(given)};
  command.addresses = command.Values("address");
  if (command.addresses.empty()) command.addresses.emplace_back();
  const bool named = !command.words.empty();
  if (named) {
    command.name = command.words.front();
    command.words.erase(command.words.begin());
  }
  const auto form = std::ranges::find(forms, command.name, &Form::name);
  if (command.Has("version")) command.print = absl::StrCat("offloadctl ", kVersion, "\n");
  if (command.Has("help") || command.name == "help") {
    command.print = form == forms.end() ? HelpFor(forms) : HelpFor({form, 1});
  }
  if (!command.print.empty()) return command;
  if (!named) return Invalid("no command: see offloadctl --help");
  if (form == forms.end()) {
    return Invalid("unknown command ", Quoted(command.name), ": see offloadctl --help");
  }
  RETURN_IF_ERROR(CheckAgainst(*form, command));
  return command;
}

StatusOr<int> Command::Number(const std::string& flag, int least, int fallback) const {
  constexpr int kMost = 1 << 20;
  int number = fallback;
  if (!Has(flag) || (absl::SimpleAtoi(Text(flag), &number) && number >= least && number <= kMost))
    return number;
  return Invalid("--", flag, ": ", Quoted(Text(flag)), " is not a whole number from ", least,
                 " to ", kMost);
}

StatusOr<int64_t> Command::Bytes(const std::string& flag) const {
  StatusOr<int64_t> bytes = Has(flag) ? ParseBytes(Text(flag)) : 0;
  return bytes.ok() ? bytes : Invalid("--", flag, ": ", bytes.status().message());
}

StatusOr<std::optional<DType>> Command::Dtype() const {
  if (!Has("dtype")) return std::nullopt;
  for (const auto& [dtype, alias] :
       {std::pair(DType::kFloat32, "fp32"), std::pair(DType::kBFloat16, "bf16"),
        std::pair(DType::kFloat16, "fp16")}) {
    if (Text("dtype") == NameOf(dtype) || Text("dtype") == alias) return dtype;
  }
  return Invalid("--dtype: ", Quoted(Text("dtype")), " is not float32, bfloat16 or float16");
}

StatusOr<UpdateRule> Command::Rule() const {
  const bool is_adamw = absl::AsciiStrToLower(Text("optimizer")) == "adamw";
  ASSIGN_OR_RETURN(const int row, is_adamw ? 0 : Choice("optimizer", RuleNames()));
  ASSIGN_OR_RETURN(const int format, Choice("state-format", {std::begin(kStateFormatNames),
                                                             std::end(kStateFormatNames)}));
  return RuleOf(kUpdateRules[row].algorithm, static_cast<StateFormat>(format), Has("average"));
}

StatusOr<int> Command::Choice(const std::string& flag,
                              const std::vector<std::string>& choices) const {
  if (!Has(flag)) return 0;
  const auto found = std::ranges::find(choices, absl::AsciiStrToLower(Text(flag)));
  if (found != choices.end()) return found - choices.begin();
  return Invalid("--", flag, ": ", Quoted(Text(flag)), " is none of ",
                 absl::StrJoin(choices, ", "));
}

}  // namespace offloadd
