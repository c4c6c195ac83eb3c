#include "server/command_line.h"

#include <filesystem>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/endpoint.h"
#include "base/flags.h"
#include "proto/limits.h"
#include "server/runtime/pool.h"

namespace offloadd {
namespace {

constexpr char kUsage[] = R"(Usage: offloadd --socket PATH [OPTION]...
  or:  offloadd --config FILE [OPTION]...

Holds and updates the optimizer state of this node's trainers.

Options:
)";

Status SetKeepJobs(const std::string& text, DaemonOptions& options) {
  constexpr std::string_view kUnits = "smhd";
  constexpr double kSeconds[] = {1, 60, 3600, 86400};
  const size_t unit = text.empty() ? std::string::npos : kUnits.find(text.back());
  double number = 0;
  if (!absl::SimpleAtod(text.substr(0, text.size() - (unit < 4 ? 1 : 0)), &number) ||
      !(number > 0)) {
    return Invalid(Quoted(text), " is not a time such as 90s, 30m, 12h or 2d");
  }
  options.keep_jobs = Seconds(number * kSeconds[unit < 4 ? unit : 0]);
  return {};
}

Status SetSocketMode(const std::string& text, DaemonOptions& options) {
  if (text.empty() || text.size() > 4 || text.find_first_not_of("01234567") < text.size()) {
    return Invalid(Quoted(text), " is not a mode such as 660");
  }
  options.socket_mode = std::stoi(text, nullptr, 8) & 0777;
  return {};
}

Status SetMemoryLimit(const std::string& text, DaemonOptions& options) {
  ASSIGN_OR_RETURN(options.memory_limit, ParseBytes(text));
  return {};
}

Status SetThreads(const std::string& text, DaemonOptions& options) {
  if (absl::SimpleAtoi(text, &options.threads) && options.threads >= 1 &&
      options.threads <= Pool::kMaxThreads)
    return {};
  return Invalid(Quoted(text), " is not from 1 to ", Pool::kMaxThreads);
}

Status SetNuma(const std::string& text, DaemonOptions& options) {
  options.numa = absl::EqualsIgnoreCase(text, "on");
  if (options.numa || absl::EqualsIgnoreCase(text, "off") || absl::SimpleAtob(text, &options.numa))
    return {};
  return Invalid(Quoted(text), " is neither on nor off");
}

template <std::string DaemonOptions::*kField>
Status SetText(const std::string& text, DaemonOptions& options) {
  options.*kField = text;
  return {};
}

template <std::string DaemonOptions::*kField>
Status SetEndpoint(const std::string& text, DaemonOptions& options) {
  options.*kField = text;
  return text.empty() ? Status() : Endpoint::Parse(text).status();
}

// A flag that the config file can also give.
struct Setting {
  const char* name;
  const char* value;  // See Flag.
  const char* help;
  Status (*set)(const std::string& text, DaemonOptions& options);
  bool is_path = false;  // In the config file it is relative to that file.
};

constexpr Setting kSettings[] = {
    {"socket", "PATH", "where to listen; PATH.fd and PATH.lock are made beside it",
     SetText<&DaemonOptions::socket>, true},
    {"socket-mode", "MODE",
     "who may connect, in octal: 666 lets every user run jobs (default: 600)", SetSocketMode},
    {"listen", "HOST:PORT", "also serve gRPC there; beyond loopback it needs the next three",
     SetEndpoint<&DaemonOptions::listen>},
    {"tls-cert", "FILE", "PEM certificate chain for --listen",
     SetText<&DaemonOptions::tls_cert_file>, true},
    {"tls-key", "FILE", "its private key", SetText<&DaemonOptions::tls_key_file>, true},
    {"token-file", "FILE", "the secret that clients of --listen must show",
     SetText<&DaemonOptions::token_file>, true},
    {"read-token-file", "FILE", "another secret, which allows only inspection",
     SetText<&DaemonOptions::read_token_file>, true},
    {"metrics", "HOST:PORT", "serve Prometheus metrics there, over plain HTTP and to anyone",
     SetEndpoint<&DaemonOptions::metrics>},
    {"nvme-dir", "DIR", "where jobs may keep state that is not in RAM",
     SetText<&DaemonOptions::nvme_dir>, true},
    {"keep-jobs", "TIME",
     "keep a named job this long without a trainer, such as 90s or 2d (default: 1h)", SetKeepJobs},
    {"memory-limit", "SIZE",
     "refuse jobs past SIZE, such as 64GiB (default: what host and cgroup allow)", SetMemoryLimit},
    {"threads", "N", "threads for updates (default: one for each CPU allowed)", SetThreads},
    {"numa", "on|off", "keep each shard's memory and threads on its GPU's NUMA node (default: on)",
     SetNuma},
    {"simd", "NAME", "the instruction set, such as avx2 (default: the best that the CPU has)",
     SetText<&DaemonOptions::simd>},
};

std::vector<Flag> DaemonFlags() {
  std::vector<Flag> flags = {
      {"config", "FILE", "read settings from FILE, as lines of NAME = VALUE; flags win over it"},
      {"check", "", "only check the settings, and the files that they name"},
      {"on-demand"}};
  for (const Setting& setting : kSettings)
    flags.push_back({setting.name, setting.value, setting.help});
  return flags;
}

std::string DaemonHelp() {
  constexpr size_t kIndent = 2, kColumn = 23;
  return kUsage + DescribeFlags(DaemonFlags(), kIndent, kColumn) +
         DescribeTerm("--help, --version", "print this, or the version", kIndent, kColumn);
}

// The config file is read here, and not by CLI11, whose format has other rules for quotes, lists
// and comments, and whose errors name no line.

// A line's value without its quotes, or else without a comment after it.
StatusOr<std::string> ValueIn(absl::string_view text) {
  text = absl::StripAsciiWhitespace(text);
  if (text.empty() || (text[0] != '"' && text[0] != '\'')) {
    const size_t comment =
        std::min({text.find(" #"), text.find("\t#"), text.substr(0, 1).find('#')});
    return std::string(absl::StripAsciiWhitespace(text.substr(0, comment)));
  }
  const size_t end = text.find(text[0], 1);
  if (end == absl::string_view::npos) return Invalid("a quote is not closed");
  const absl::string_view rest = absl::StripAsciiWhitespace(text.substr(end + 1));
  if (!rest.empty() && rest[0] != '#') return Invalid("there is text after the closing quote");
  return std::string(text.substr(1, end - 1));
}

Status ApplyLine(absl::string_view line, const std::filesystem::path& folder,
                 std::set<std::string>& seen, DaemonOptions& options) {
  const size_t equals = line.find('=');
  if (equals == absl::string_view::npos) return Invalid("expected NAME = VALUE");
  const absl::string_view given =
      absl::StripPrefix(absl::StripAsciiWhitespace(line.substr(0, equals)), "--");
  const std::string name = absl::StrReplaceAll(absl::AsciiStrToLower(given), {{"_", "-"}});
  const Setting* setting = std::ranges::find(kSettings, name, &Setting::name);
  if (setting == std::end(kSettings)) {
    return Invalid("there is no setting ", Quoted(name.substr(0, 100)), ": see offloadd --help");
  }
  if (!seen.insert(name).second) return Invalid(name, " is set twice");
  ASSIGN_OR_RETURN(const std::string value, ValueIn(line.substr(equals + 1)));
  if (value.empty()) return {};
  const Status status = setting->set(setting->is_path ? (folder / value).string() : value, options);
  return status.ok() ? status : Invalid(name, ": ", status.message());
}

Status ApplyFile(const std::string& path, DaemonOptions& options) {
  ASSIGN_OR_RETURN(const std::string text, ReadSmallFile(path));
  if (text.find('\0') != std::string::npos)
    return Invalid(Quoted(path), " is not UTF-8: save it so");
  std::set<std::string> seen;
  int number = 0;
  const std::string lines =
      absl::StrReplaceAll(absl::StripPrefix(text, "\xEF\xBB\xBF"), {{"\r\n", "\n"}});
  for (absl::string_view line : absl::StrSplit(lines, absl::ByAnyChar("\r\n"))) {
    ++number;
    line = absl::StripAsciiWhitespace(line);
    if (line.empty() || line[0] == '#' || line[0] == ';') continue;
    const Status status = ApplyLine(line, std::filesystem::path(path).parent_path(), seen, options);
    if (!status.ok()) return Invalid(Printable(path), ":", number, ": ", status.message());
  }
  return {};
}

Status CheckCombination(const DaemonOptions& options) {
  if (options.socket.empty()) return Invalid("--socket PATH is required; see offloadd --help");
  if (options.listen.empty() &&
      !(options.tls_cert_file + options.tls_key_file + options.token_file + options.read_token_file)
           .empty()) {
    return Invalid("--tls-cert, --tls-key and the token files apply only to --listen");
  }
  return {};
}

}  // namespace

StatusOr<CommandLine> CommandLine::Parse(int argc, char** argv) {
  const StatusOr<Arguments> given = ParseArguments(DaemonFlags(), argc, argv);
  if (!given.ok()) return Invalid(given.status().message(), "; see offloadd --help");
  CommandLine command = {.on_demand = given->Has("on-demand"), .only_check = given->Has("check")};
  if (given->Has("version")) command.print = absl::StrCat("offloadd ", kVersion, "\n");
  if (given->Has("help")) command.print = DaemonHelp();
  for (const std::string& path : given->Values("config")) {
    RETURN_IF_ERROR(ApplyFile(path, command.options));
  }
  for (const Setting& setting : kSettings) {
    for (const std::string& value : given->Values(setting.name)) {
      const Status status = setting.set(value, command.options);
      if (!status.ok()) return Invalid("--", setting.name, ": ", status.message());
    }
  }
  // One that the library starts has only inherited its trainer's supervisor.
  command.options.supervised = !command.on_demand;
  if (!command.print.empty()) return command;
  if (!given->words.empty()) return Invalid("unexpected argument ", Quoted(given->words[0]));
  RETURN_IF_ERROR(CheckCombination(command.options));
  return command;
}

}  // namespace offloadd
