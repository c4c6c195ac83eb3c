#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "base/handles.h"
#include "base/text.h"
#include "client/transport/address.h"
#include "proto/limits.h"

namespace offloadd {
namespace {

constexpr int kStartTimeoutMs = 60'000;

// Beside the library, in an installed prefix, in Bazel's tree, or else on PATH.
std::string DaemonProgram() {
  Dl_info library = {};
  dladdr(reinterpret_cast<void*>(&DaemonProgram), &library);
  std::error_code ignored;
  const bool linked_in = library.dli_fname == std::string_view(program_invocation_name);
  const char* self = linked_in ? "/proc/self/exe" : library.dli_fname;
  const auto folder = std::filesystem::canonical(self, ignored).parent_path();
  for (const char* relative :
       {"offloadd", "../bin/offloadd", "../server/offloadd", "../../server/offloadd"}) {
    const auto path = folder / relative;
    if (!folder.empty() && std::filesystem::is_regular_file(path, ignored)) return path;
  }
  return "offloadd";
}

StatusOr<pid_t> Spawn(const Address& address, int error_fd) {
  posix_spawn_file_actions_t files;
  posix_spawnattr_t attributes;
  posix_spawn_file_actions_init(&files);
  posix_spawnattr_init(&attributes);
  const absl::Cleanup destroy = [&] {
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
  };
  posix_spawn_file_actions_adddup2(&files, error_fd, STDERR_FILENO);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);

  const std::string program = DaemonProgram();
  std::vector<std::string> flags = address.flags;
  flags.insert(flags.begin(), {program, "--on-demand", "--socket", address.socket});
  std::vector<char*> arguments(flags.size() + 1);
  for (size_t i = 0; i < flags.size(); ++i) arguments[i] = flags[i].data();
  pid_t child = 0;
  const int error =
      posix_spawnp(&child, program.c_str(), &files, &attributes, arguments.data(), environ);
  if (error != 0) return SystemError(error, "cannot start ", Quoted(program));
  return child;
}

}  // namespace

Status StartDaemon(const Address& address) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return SystemError(errno, "cannot start a daemon");
  const UniqueFd errors(ends[0]);
  ASSIGN_OR_RETURN(const pid_t child, Spawn(address, UniqueFd(ends[1]).get()));

  // The child exits once the daemon behind it is serving, or has said why it cannot.
  std::string said;
  int status = 0;
  constexpr int kTickMs = 5;
  for (int waited = 0;; waited += kTickMs) {
    const bool over = waitpid(child, &status, WNOHANG) != 0;
    pollfd readable = {errors.get(), POLLIN, 0};
    char block[4096];
    if (poll(&readable, 1, 0) > 0 && said.size() < sizeof block) {
      said.append(block, std::max<ssize_t>(read(errors.get(), block, sizeof block), 0));
    }
    if (over) break;
    if (waited > kStartTimeoutMs) kill(child, SIGKILL);
    poll(nullptr, 0, kTickMs);
  }
  if (status == 0 || (WIFEXITED(status) && WEXITSTATUS(status) == kSocketTaken)) return {};
  absl::StripAsciiWhitespace(&said);
  return Error(absl::StatusCode::kUnavailable, "the daemon did not start: ",
               said.empty() ? absl::StrCat("wait status ", status) : Printable(said));
}

}  // namespace offloadd
