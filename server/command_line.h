// offloadd's flags, and the config file that holds the same settings.
#ifndef SERVER_COMMAND_LINE_H_
#define SERVER_COMMAND_LINE_H_

#include "server/daemon.h"

namespace offloadd {

struct CommandLine {
  // Reads the config files that the flags name. A failure names the flag, or the file and line.
  static StatusOr<CommandLine> Parse(int argc, char** argv);

  DaemonOptions options;
  bool on_demand = false;  // Started by the library: detach, and leave when idle.
  bool only_check = false;
  std::string print;  // Only print this.
};

}  // namespace offloadd

#endif  // SERVER_COMMAND_LINE_H_
