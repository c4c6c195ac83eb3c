#include <fcntl.h>
#include <getopt.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <iostream>

#include "absl/strings/numbers.h"
#include "proto/handles.h"
#include "proto/limits.h"
#include "proto/log.h"
#include "proto/text.h"
#include "server/daemon.h"
#include "server/pool.h"

namespace offloadd {
namespace {

constexpr char kUsage[] = R"(usage: offloadd --socket PATH [OPTION]...

Holds and updates the optimizer state of this node's trainers.

  --socket PATH        where to listen; PATH.fd and PATH.lock are made beside it
  --socket-mode MODE   who may connect, in octal: 666 lets every user run jobs (default: 600)
  --listen HOST:PORT   also serve gRPC there; beyond loopback it needs the next three
  --tls-cert FILE      PEM certificate chain for --listen
  --tls-key FILE       its private key
  --token-file FILE    the secret that clients of --listen must show
  --read-token-file FILE  another secret, which allows only inspection
  --nvme-dir DIR       where jobs may keep state that is not in RAM
  --keep-jobs TIME     keep a named job this long without a trainer, such as 90s or 2d (default: 1h)
  --memory-limit SIZE  refuse jobs past SIZE, such as 64GiB (default: what host and cgroup allow)
  --threads N          threads for updates (default: one for each CPU allowed)
  --simd NAME          the instruction set, such as avx2 (default: the best that the CPU has)
  --help, --version
)";

struct Command {
  DaemonOptions options;
  bool on_demand = false;  // Started by the library: detach, and leave when idle.
  std::string print;       // Only print this.
};

std::string* TextOption(int flag, DaemonOptions& options) {
  const std::pair<char, std::string*> texts[] = {
      {'s', &options.socket},       {'l', &options.listen},     {'c', &options.tls_cert_file},
      {'k', &options.tls_key_file}, {'o', &options.token_file}, {'r', &options.read_token_file},
      {'n', &options.nvme_dir},     {'i', &options.simd}};
  for (const auto& [letter, text] : texts) {
    if (letter == flag) return text;
  }
  return nullptr;
}

StatusOr<Seconds> ParseTime(const std::string& text) {
  constexpr std::string_view kUnits = "smhd";
  constexpr double kSeconds[] = {1, 60, 3600, 86400};
  const size_t unit = text.empty() ? std::string::npos : kUnits.find(text.back());
  double number = 0;
  if (!absl::SimpleAtod(text.substr(0, text.size() - (unit < 4 ? 1 : 0)), &number) ||
      !(number > 0)) {
    return Invalid("--keep-jobs: ", Quoted(text), " is not a time such as 90s, 30m, 12h or 2d");
  }
  return Seconds(number * kSeconds[unit < 4 ? unit : 0]);
}

Status ApplyFlag(int flag, const std::string& value, Command& command) {
  DaemonOptions& options = command.options;
  if (std::string* text = TextOption(flag, options)) {
    *text = value;
    return {};
  }
  switch (flag) {
    case 'e': {
      ASSIGN_OR_RETURN(options.keep_jobs, ParseTime(value));
      break;
    }
    case 'p':
      if (value.empty() || value.size() > 4 || value.find_first_not_of("01234567") < value.size()) {
        return Invalid("--socket-mode: ", Quoted(value), " is not a mode such as 660");
      }
      options.socket_mode = std::stoi(value, nullptr, 8) & 0777;
      break;
    case 'd':
      command.on_demand = true;
      break;
    case 'h':
      command.print = kUsage;
      break;
    case 'v':
      command.print = absl::StrCat("offloadd ", kVersion, "\n");
      break;
    case 'm': {
      const auto bytes = ParseBytes(value);
      if (!bytes.ok()) return Invalid("--memory-limit: ", bytes.status().message());
      options.memory_limit = *bytes;
      break;
    }
    case 't':
      if (!absl::SimpleAtoi(value, &options.threads) || options.threads < 1 ||
          options.threads > Pool::kMaxThreads) {
        return Invalid("--threads: ", Quoted(value), " is not from 1 to ", Pool::kMaxThreads);
      }
      break;
    default:
      return Invalid("see offloadd --help");
  }
  return {};
}

StatusOr<Command> Parse(int argc, char** argv) {
  const option flags[] = {{"socket", 1, nullptr, 's'},      {"listen", 1, nullptr, 'l'},
                          {"tls-cert", 1, nullptr, 'c'},    {"tls-key", 1, nullptr, 'k'},
                          {"token-file", 1, nullptr, 'o'},  {"read-token-file", 1, nullptr, 'r'},
                          {"socket-mode", 1, nullptr, 'p'}, {"nvme-dir", 1, nullptr, 'n'},
                          {"keep-jobs", 1, nullptr, 'e'},   {"memory-limit", 1, nullptr, 'm'},
                          {"threads", 1, nullptr, 't'},     {"simd", 1, nullptr, 'i'},
                          {"on-demand", 0, nullptr, 'd'},   {"help", 0, nullptr, 'h'},
                          {"version", 0, nullptr, 'v'},     {}};
  Command command;
  for (int flag = 0; (flag = getopt_long(argc, argv, "h", flags, nullptr)) != -1;) {
    RETURN_IF_ERROR(ApplyFlag(flag, optarg == nullptr ? "" : optarg, command));
  }
  DaemonOptions& options = command.options;
  // One that the library starts has only inherited its trainer's supervisor.
  options.supervised = !command.on_demand;
  if (!command.print.empty()) return command;
  if (optind < argc) return Invalid("unexpected argument ", Quoted(argv[optind]));
  if (options.socket.empty()) return Invalid("--socket PATH is required; see offloadd --help");
  if (options.listen.empty() &&
      !(options.tls_cert_file + options.tls_key_file + options.token_file + options.read_token_file)
           .empty()) {
    return Invalid("--tls-cert, --tls-key and the token files apply only to --listen");
  }
  return command;
}

// Goes on in a child, so that the trainer is left with no zombie. The parent exits with the byte
// written to the returned pipe, or 1 if the child dies first.
UniqueFd Detach() {
  closefrom(STDERR_FILENO + 1);
  int ends[2];
  if (chdir("/") != 0 || pipe2(ends, O_CLOEXEC) != 0) _exit(1);
  const pid_t child = fork();
  if (child == 0) {
    close(ends[0]);
    return UniqueFd(ends[1]);
  }
  close(ends[1]);
  char status = 1;
  _exit(child > 0 && read(ends[0], &status, 1) == 1 ? status : 1);
}

// A daemon that has started must let go of the pipe that carried its start-up errors.
void LogTo(const std::string& path) {
  const UniqueFd log(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_APPEND | O_CLOEXEC, 0600));
  dup2(log.valid() ? log.get() : STDOUT_FILENO, STDERR_FILENO);
}

int Run(const Command& command) {
  const UniqueFd parent = command.on_demand ? Detach() : UniqueFd();
  umask(077);
  rlimit files = {};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  (void)signal(SIGPIPE, SIG_IGN);
  sigset_t stop;
  sigemptyset(&stop);
  sigaddset(&stop, SIGTERM);
  sigaddset(&stop, SIGINT);
  pthread_sigmask(SIG_BLOCK, &stop, nullptr);

  auto daemon = Daemon::Start(command.options);
  char status = 0;
  if (!daemon.ok()) {
    Log(daemon.status().message());
    status = absl::IsAlreadyExists(daemon.status()) ? kSocketTaken : 1;
  }
  const std::string log = command.options.socket + ".log";
  if (command.on_demand) {
    if (daemon.ok()) LogTo(log);
    if (write(parent.get(), &status, 1) != 1) Log("the process that started the daemon has gone");
  }
  if (!daemon.ok()) return status;

  const timespec tick = {command.on_demand ? 0 : 60, 100'000'000};
  while (sigtimedwait(&stop, nullptr, &tick) < 0) {
    if (command.on_demand && (*daemon)->RetireIfIdle(Seconds(10), Seconds(0.5))) break;
  }
  if (command.on_demand) unlink(log.c_str());
  return 0;
}

}  // namespace
}  // namespace offloadd

int main(int argc, char** argv) {
  const auto command = offloadd::Parse(argc, argv);
  if (!command.ok()) {
    offloadd::Log(command.status().message());
    return 2;
  }
  if (command->print.empty()) return offloadd::Run(*command);
  std::cout << command->print;
  return 0;
}
