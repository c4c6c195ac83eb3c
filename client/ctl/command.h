// offloadctl's command line.
#ifndef CLIENT_CTL_COMMAND_H_
#define CLIENT_CTL_COMMAND_H_

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "kernels/dtype.h"

namespace offloadd {

struct Command {
  // Refuses an unknown command, and arguments that it does not take.
  static StatusOr<Command> Parse(int argc, char** argv);

  bool Has(const std::string& flag) const { return flags.contains(flag); }
  std::string Text(const std::string& flag) const { return Has(flag) ? flags.at(flag) : ""; }
  StatusOr<int> Number(const std::string& flag, int least, int fallback) const;
  StatusOr<int64_t> Bytes(const std::string& flag) const;  // Zero if it is not given.
  StatusOr<std::optional<DType>> Dtype() const;

  // The index of the flag's value in `choices`, or 0.
  StatusOr<int> Choice(const std::string& flag, const std::vector<std::string>& choices) const;

  std::string name;
  std::vector<std::string> words;      // After the name.
  std::vector<std::string> addresses;  // One that is empty, if none is given.
  std::map<std::string, std::string> flags;
  std::string print;  // Only print this.
};

}  // namespace offloadd

#endif  // CLIENT_CTL_COMMAND_H_
