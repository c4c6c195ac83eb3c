#include "client/ctl/command.h"

#include <getopt.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "proto/limits.h"

namespace offloadd {
namespace {

struct Form {
  const char* name;
  size_t least, most;  // Words.
  const char* help;    // Its flags are those that this names.
};

constexpr Form kForms[] = {
    {"status", 0, 0, R"(  status                  the daemon's version, threads and memory
)"},
    {"jobs", 0, 0, R"(  jobs                    a line for each shard of each job
)"},
    {"top", 0, 1,
     R"(  top [JOB]               a live view of steps, norms and update times; q ends it
      --interval SECONDS  between frames (default: 1)
      --once              print one frame, as it does when the output is not a terminal
)"},
    {"inspect", 0, 17, R"(  inspect [JOB [PATTERN]...]
                          a job's settings and tensors, with the norms of gradient and update.
                          For names or patterns such as '*.attn.*', those of the state too
      --histogram         how the state's magnitudes are spread
      --slice STATE:BEGIN:END
                          one tensor's values, such as exp_avg:0:10, or master for all
      --stage N           the slice's model-parallel rank
)"},
    {"export", 2, 2,
     R"(  export SOURCE TARGET    write the whole weights of a JOB, or of the latest checkpoint in a folder
                          that an optimizer, an engine or Trainer has saved to, to
                          TARGET/model.safetensors, or to TARGET if it ends in .safetensors
      --dtype DTYPE       float32, bfloat16 or float16 (default: the model's)
      --stage N           only those of one model-parallel rank
      --force             replace a file that has other tensors, and do not keep it as FILE.old
)"},
    {"drop", 1, 1, R"(  drop JOB                free a job's state
      --force             even if it has a trainer
)"},
    {"plan", 1, 1,
     R"(  plan MODEL              what a size such as 7B, or a safetensors folder, needs in RAM, NVMe
                          and GPU memory on each node; exits with 1 if it does not fit
      --dtype DTYPE       of the weights (default: bfloat16)
      --trainable SIZE    if only so many parameters train, as with LoRA
      --optimizer NAME    adam, sgd, adagrad or lion (default: adam)
      --accumulate        a step has several backward passes
      --storage STORAGE   ram, nvme or auto (default: ram)
      --ranks N           data-parallel ranks on each node (default: 1)
      --nodes N           (default: 1)
      --sharded           the weights are sharded too, as at stage 3
      --memory SIZE       the RAM there is (default: the daemon's, or else this machine's)
      --nvme-dir DIR      where NVMe state would go (default: the daemon's folder)
      --gpu-memory SIZE   of each GPU
)"},
    {"doctor", 0, 0,
     R"(  doctor                  check this machine and the daemon, run a few steps against a reference,
                          and say what to change; exits with 1 if something fails
)"},
};

constexpr char kCommonHelp[] = R"(
JOB is a name, an id or the start of an id (4 characters or more for drop and export). inspect
needs none if there is one job.

Options:
  --address ADDRESS       unix:PATH or HOST:PORT (default: OFFLOADD_ADDRESS, then the system's
                          daemon, then the one that your trainer started). Repeat it for each
                          daemon that holds a part of the job
  --json                  print JSON
  --help, --version       print this, or the version
)";

constexpr option kFlags[] = {{"accumulate", 0}, {"address", 1},
                             {"dtype", 1},      {"force", 0},
                             {"gpu-memory", 1}, {"help", 0},
                             {"histogram", 0},  {"interval", 1},
                             {"json", 0},       {"memory", 1},
                             {"nodes", 1},      {"nvme-dir", 1},
                             {"once", 0},       {"optimizer", 1},
                             {"ranks", 1},      {"sharded", 0},
                             {"slice", 1},      {"stage", 1},
                             {"storage", 1},    {"trainable", 1},
                             {"version", 0},    {}};

std::string HelpFor(const Form* form) {
  std::string help =
      "Usage: offloadctl [--address ADDRESS]... COMMAND [--json]\n\n"
      "Inspects and manages offloadd.\n\nCommands:\n";
  for (const Form& each : kForms) help += form == nullptr || form == &each ? each.help : "";
  return help + kCommonHelp;
}

Status CheckAgainst(const Form& form, const Command& command) {
  const std::string see = absl::StrCat(": see offloadctl ", form.name, " --help");
  if (command.words.size() > form.most)
    return Invalid("unexpected argument ", Quoted(command.words.back()), see);
  if (command.words.size() < form.least ||
      (form.least > 0 && std::ranges::count(command.words, "") > 0)) {
    return Invalid(form.name, " needs more arguments", see);
  }
  if (command.name == "plan" && command.Has("stage"))
    return Invalid("plan takes no --stage: give --sharded for stage 3, and nothing for 1 or 2");
  for (const auto& [flag, value] : command.flags) {
    // Earlier releases let any command have the last three.
    const bool common = flag == "json" || flag == "address" || flag == "force" || flag == "dtype" ||
                        flag == "stage";
    if (!common && !absl::StrContains(form.help, "--" + flag + " ")) {
      return Invalid(form.name, " takes no --", flag, see);
    }
  }
  return {};
}

}  // namespace

StatusOr<Command> Command::Parse(int argc, char** argv) {
  Command command;
  for (int index = 0, flag = 0; (flag = getopt_long(argc, argv, "h", kFlags, &index)) != -1;) {
    if (flag == '?') return Invalid("see offloadctl --help");
    const std::string name = flag == 'h' ? "help" : kFlags[index].name;
    command.flags[name] = optarg == nullptr ? "" : optarg;
    if (name == "address") command.addresses.push_back(command.flags[name]);
  }
  if (command.addresses.empty()) command.addresses.emplace_back();
  if (optind < argc) {
    command.name = argv[optind];
    command.words = {argv + optind + 1, argv + argc};
  }
  const Form* form = std::ranges::find(kForms, command.name, &Form::name);
  if (form == std::end(kForms)) form = nullptr;
  if (command.Has("version")) command.print = absl::StrCat("offloadctl ", kVersion, "\n");
  if (command.Has("help") || command.name == "help") command.print = HelpFor(form);
  if (!command.print.empty()) return command;
  if (optind == argc) return Invalid("no command: see offloadctl --help");
  if (form == nullptr)
    return Invalid("unknown command ", Quoted(command.name), ": see offloadctl --help");
  RETURN_IF_ERROR(CheckAgainst(*form, command));
  return command;
}

StatusOr<int> Command::Number(const std::string& flag, int least, int fallback) const {
  constexpr int kMost = 1 << 20;
  int number = fallback;
  if (!Has(flag) || (absl::SimpleAtoi(Text(flag), &number) && number >= least && number <= kMost))
    return number;
  return Invalid("--", flag, ": ", Quoted(Text(flag)), " is not a number from ", least, " to ",
                 kMost);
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

StatusOr<int> Command::Choice(const std::string& flag,
                              const std::vector<std::string>& choices) const {
  if (!Has(flag)) return 0;
  const auto found = std::ranges::find(choices, absl::AsciiStrToLower(Text(flag)));
  if (found != choices.end()) return found - choices.begin();
  return Invalid("--", flag, ": ", Quoted(Text(flag)), " is none of ",
                 absl::StrJoin(choices, ", "));
}

}  // namespace offloadd
