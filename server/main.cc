#include <fcntl.h>
#include <sys/stat.h>

#include <csignal>
#include <iostream>
#include <optional>

#include "base/handles.h"
#include "base/log.h"
#include "base/text.h"
#include "proto/limits.h"
#include "server/command_line.h"
#include "server/process_setup.h"

namespace offloadd {
namespace {

bool JournalHasStandardError() {
  struct stat about = {};
  return fstat(STDERR_FILENO, &about) == 0 &&
         Variable("JOURNAL_STREAM") == absl::StrCat(about.st_dev, ":", about.st_ino);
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

// A scheduler that preempts a job sends SIGTERM to its trainers and its own daemon alike. They may
// want another step and a checkpoint, so that daemon waits for them to leave.
void AwaitEnd(Daemon& daemon, bool on_demand, const sigset_t& signals) {
  constexpr Seconds kTrainersTimeout(600);
  const timespec tick = {on_demand ? 0 : 60, 100'000'000};
  for (std::optional<Clock::time_point> asked;;) {
    const int got = sigtimedwait(&signals, nullptr, &tick);
    if (got == SIGINT || (got == SIGTERM && !on_demand)) return;
    if (got == SIGHUP) Log("warning: SIGHUP does nothing: restart the daemon to change settings");
    if (got == SIGTERM && !asked) {
      asked = Clock::now();
      Log("SIGTERM: serving until the trainers have left, for up to ", kTrainersTimeout.count(),
          " s");
    }
    if (asked && (!daemon.HasTrainers() || Clock::now() - *asked > kTrainersTimeout)) return;
    if (on_demand && daemon.RetireIfIdle(Seconds(10), Seconds(0.5))) return;
  }
}

int Run(const CommandLine& command) {
  const UniqueFd parent = command.on_demand ? Detach() : UniqueFd();
  umask(077);
  PrepareForLimits();
  if (command.on_demand) DropBinding();
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGTERM, SIGINT, SIGHUP}) sigaddset(&signals, number);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);

  auto daemon = Daemon::Start(command.options);
  char status = 0;
  if (!daemon.ok()) {
    Log("error: ", daemon.status().message());
    status = absl::IsAlreadyExists(daemon.status()) ? kSocketTaken : 1;
  }
  const std::string log = command.options.socket + ".log";
  if (command.on_demand) {
    if (daemon.ok()) LogTo(log);
    if (write(parent.get(), &status, 1) != 1) Log("the process that started the daemon has gone");
  }
  if (!daemon.ok()) return status;

  AwaitEnd(**daemon, command.on_demand, signals);
  Log("stopping, once the steps in flight are over");
  if (command.on_demand) unlink(log.c_str());
  return 0;
}

}  // namespace
}  // namespace offloadd

int main(int argc, char** argv) {
  offloadd::SecureStandardStreams();
  offloadd::logs_to_journal = offloadd::JournalHasStandardError();
  const auto command = offloadd::CommandLine::Parse(argc, argv);
  absl::Status status = command.status();
  if (status.ok() && command->only_check) status = offloadd::Daemon::Check(command->options);
  if (!status.ok()) {
    offloadd::Log("error: ", status.message());
    return 2;
  }
  if (command->print.empty() && !command->only_check) return offloadd::Run(*command);
  std::cout << (command->print.empty() ? "the settings are valid\n" : command->print);
  return 0;
}
