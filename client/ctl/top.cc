#include "client/ctl/top.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <termios.h>

#include <csignal>
#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "base/handles.h"
#include "base/text.h"
#include "client/ctl/top_frame.h"

namespace offloadd {
namespace {

constexpr int kRecentSteps = 60;
constexpr Seconds kFrameTimeout(3);

// A handler may run on one of gRPC's threads, so it wakes the main one through a pipe.
int signal_pipe[2] = {-1, -1};

void PassSignalOn(int number) {
  const char byte = static_cast<char>(number);
  [[maybe_unused]] const ssize_t written = write(signal_pipe[1], &byte, 1);
}

// The alternate screen, with keys unechoed, for as long as it lives.
class Screen {
 public:
  Screen() : keys_(tcgetattr(STDIN_FILENO, &before_) == 0) {
    if (pipe(signal_pipe) == 0) {
      for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGWINCH})
        (void)signal(number, PassSignalOn);
    }
    termios raw = before_;
    raw.c_lflag &= ~(ICANON | ECHO);
    raw.c_cc[VSUSP] = _POSIX_VDISABLE;  // The shell would be left on this screen.
    if (keys_) tcsetattr(STDIN_FILENO, TCSANOW, &raw);
    std::cout << "\033[?1049h\033[?25l";
  }
  ~Screen() {
    std::cout << "\033[?25h\033[?1049l" << std::flush;
    if (keys_) tcsetattr(STDIN_FILENO, TCSANOW, &before_);
  }

  // Returns false when it is time to end.
  bool Wait(double seconds) const {
    pollfd sources[] = {{signal_pipe[0], POLLIN, 0}, {keys_ ? STDIN_FILENO : -1, POLLIN, 0}};
    if (poll(sources, 2, static_cast<int>(seconds * 1000)) <= 0) return true;
    char byte = 0;
    if (sources[0].revents != 0) return read(signal_pipe[0], &byte, 1) == 1 && byte == SIGWINCH;
    return read(STDIN_FILENO, &byte, 1) == 1 && byte != 'q' && byte != 'Q';
  }

 private:
  termios before_ = {};
  const bool keys_;
};

winsize TerminalSize() {
  winsize size = {};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 && size.ws_row > 0)
    return size;
  int columns = 0;
  if (!absl::SimpleAtoi(Variable("COLUMNS"), &columns) || columns < 1 || columns > 10'000)
    columns = 160;
  return {.ws_row = 1000, .ws_col = static_cast<uint16_t>(columns)};
}

Frame TakeFrame(const DaemonGroup& daemons, const std::string& word, Status& failure) {
  Frame frame = {.statuses = daemons.Statuses(kFrameTimeout), .word = word};
  for (const DaemonClient& daemon : daemons.all())
    frame.addresses.push_back(daemon.address().ToString());
  const v1::ListJobsResponse all = daemons.ListJobs(kRecentSteps, kFrameTimeout, failure);
  for (v1::Job& job : JobsNamedBy(all, word)) *frame.jobs.add_jobs() = std::move(job);
  return frame;
}

void Show(const Frame& frame) {
  const winsize size = TerminalSize();
  std::vector<std::string> lines = Draw(frame, size.ws_col);
  if (lines.size() > size.ws_row) {
    const size_t more = lines.size() - size.ws_row + 1;
    lines.resize(size.ws_row);
    lines.back() = Clipped(absl::StrCat("and ", more, " more lines"), size.ws_col);
  }
  // Erased before it is written: after a full line, some terminals would erase its last cell.
  std::string text = "\033[H";
  for (size_t row = 0; row < size.ws_row; ++row) {
    const std::string line = row < lines.size() ? lines[row] : "";
    absl::StrAppend(&text, "\033[", row + 1, "H\033[K", line.starts_with("JOB ") ? "\033[1m" : "",
                    line, "\033[m");
  }
  std::cout << text << std::flush;
}

}  // namespace

StatusOr<Output> Top(const DaemonGroup& daemons, const Command& command) {
  double interval = 1;
  if (command.Has("interval") && !(absl::SimpleAtod(command.Text("interval"), &interval) &&
                                   interval >= 0.05 && interval <= 3600)) {
    return Invalid("--interval: ", Quoted(command.Text("interval")), " is not from 0.05 to 3600");
  }
  const std::string word = command.words.empty() ? "" : command.words[0];
  Status failure;
  Frame frame = TakeFrame(daemons, word, failure);
  if (std::ranges::none_of(frame.statuses, [](const auto& status) { return status.ok(); }))
    return frame.statuses[0].status();
  if (command.Has("once") || command.Has("json") || isatty(STDOUT_FILENO) == 0 ||
      Variable("TERM") == "dumb") {
    return Output{absl::StrJoin(Draw(frame, TerminalSize().ws_col), "\n") + "\n",
                  ToJson(frame.jobs), failure};
  }
  for (const Screen screen; Show(frame), screen.Wait(interval);)
    frame = TakeFrame(daemons, word, failure);
  return Output();
}

}  // namespace offloadd
