#include "server/command_line.h"

#include <getopt.h>

#include <filesystem>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/endpoint.h"
#include "proto/limits.h"
#include "server/runtime/pool.h"

namespace offloadd {
namespace {

constexpr char kUsage[] = R"(Usage: offloadd --socket PATH [OPTION]...
  or:  offloadd --config FILE [OPTION]...

Holds and updates the optimizer state of this node's trainers.

Options:
  --config FILE        read settings from FILE, as lines of NAME = VALUE; flags win over it
  --check              only check the settings, and the files that they name
  --socket PATH        where to listen; PATH.fd and PATH.lock are made beside it
  --socket-mode MODE   who may connect, in octal: 666 lets every user run jobs (default: 600)
  --listen HOST:PORT   also serve gRPC there; beyond loopback it needs the next three
  --tls-cert FILE      PEM certificate chain for --listen
  --tls-key FILE       its private key
  --token-file FILE    the secret that clients of --listen must show
  --read-token-file FILE  another secret, which allows only inspection
  --metrics HOST:PORT  serve Prometheus metrics there, over plain HTTP and to anyone
  --nvme-dir DIR       where jobs may keep state that is not in RAM
  --keep-jobs TIME     keep a named job this long without a trainer, such as 90s or 2d (default: 1h)
  --memory-limit SIZE  refuse jobs past SIZE, such as 64GiB (default: what host and cgroup allow)
  --threads N          threads for updates (default: one for each CPU allowed)
  --numa on|off        keep each shard's memory and threads on its GPU's NUMA node (default: on)
  --simd NAME          the instruction set, such as avx2 (default: the best that the CPU has)
  --help, --version    print this, or the version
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

struct Setting {
  const char* name;
  Status (*set)(const std::string& text, DaemonOptions& options);
  bool is_path = false;
};

constexpr Setting kSettings[] = {
    {"socket", SetText<&DaemonOptions::socket>, true},
    {"socket-mode", SetSocketMode},
    {"listen", SetEndpoint<&DaemonOptions::listen>},
    {"tls-cert", SetText<&DaemonOptions::tls_cert_file>, true},
    {"tls-key", SetText<&DaemonOptions::tls_key_file>, true},
    {"token-file", SetText<&DaemonOptions::token_file>, true},
    {"read-token-file", SetText<&DaemonOptions::read_token_file>, true},
    {"metrics", SetEndpoint<&DaemonOptions::metrics>},
    {"nvme-dir", SetText<&DaemonOptions::nvme_dir>, true},
    {"keep-jobs", SetKeepJobs},
    {"memory-limit", SetMemoryLimit},
    {"threads", SetThreads},
    {"numa", SetNuma},
    {"simd", SetText<&DaemonOptions::simd>},
};

// Without its quotes, or else without a comment after it.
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
  constexpr int kFirstSetting = 256;
  std::vector<option> flags = {{"config", 1, nullptr, 'c'},
                               {"check", 0, nullptr, 'k'},
                               {"on-demand", 0, nullptr, 'd'},
                               {"help", 0, nullptr, 'h'},
                               {"version", 0, nullptr, 'v'}};
  for (int i = 0; i < std::ssize(kSettings); ++i)
    flags.push_back({kSettings[i].name, 1, nullptr, kFirstSetting + i});
  flags.push_back({});
  CommandLine command;
  std::vector<std::pair<const Setting*, std::string>> given;
  for (int flag = 0; (flag = getopt_long(argc, argv, "h", flags.data(), nullptr)) != -1;) {
    if (flag == '?') return Invalid("see offloadd --help");
    if (flag >= kFirstSetting) given.emplace_back(&kSettings[flag - kFirstSetting], optarg);
    if (flag == 'c') RETURN_IF_ERROR(ApplyFile(optarg, command.options));
    if (flag == 'h') command.print = kUsage;
    if (flag == 'v') command.print = absl::StrCat("offloadd ", kVersion, "\n");
    command.on_demand |= flag == 'd';
    command.only_check |= flag == 'k';
  }
  for (const auto& [setting, value] : given) {
    const Status status = setting->set(value, command.options);
    if (!status.ok()) return Invalid("--", setting->name, ": ", status.message());
  }
  // One that the library starts has only inherited its trainer's supervisor.
  command.options.supervised = !command.on_demand;
  if (!command.print.empty()) return command;
  if (optind < argc) return Invalid("unexpected argument ", Quoted(argv[optind]));
  RETURN_IF_ERROR(CheckCombination(command.options));
  return command;
}

}  // namespace offloadd
