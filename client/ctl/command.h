// offloadctl's command line.
#ifndef CLIENT_CTL_COMMAND_H_
#define CLIENT_CTL_COMMAND_H_

#include <optional>
#include <string>
#include <vector>

#include "base/flags.h"
#include "base/status.h"
#include "kernels/dtype.h"
#include "kernels/update_rules.h"

namespace offloadd {

// Its words are those after the command's name. Every failure is kInvalidArgument.
struct Command : Arguments {
  // Refuses an unknown command, and arguments that it does not take.
  static StatusOr<Command> Parse(int argc, char** argv);

  StatusOr<int> Number(const std::string& flag, int least, int fallback) const;
  StatusOr<int64_t> Bytes(const std::string& flag) const;  // Zero if it is not given.
  StatusOr<std::optional<DType>> Dtype() const;
  StatusOr<UpdateRule> Rule() const;  // Of --optimizer.

  // The index of the flag's value in `choices`, or 0.
  StatusOr<int> Choice(const std::string& flag, const std::vector<std::string>& choices) const;

  std::string name;
  std::vector<std::string> addresses;  // One that is empty, if none is given.
  std::string print;                   // Only print this.
};

}  // namespace offloadd

#endif  // CLIENT_CTL_COMMAND_H_
