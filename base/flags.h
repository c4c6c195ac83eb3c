// Command lines. This is the only code that includes CLI11, which is slow to compile.
#ifndef BASE_FLAGS_H_
#define BASE_FLAGS_H_

#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/status.h"

namespace offloadd {

struct Flag {
  std::string name;   // Without its dashes.
  std::string value;  // What the help calls its value, such as "FILE". Empty if it takes none.
  std::string help;   // Empty if the help does not list it.
};

struct Arguments {
  bool Has(const std::string& flag) const { return flags.contains(flag); }

  // All that were given, in order, and the last of them. These are empty if there are none.
  std::vector<std::string> Values(const std::string& flag) const {
    return Has(flag) ? flags.at(flag) : std::vector<std::string>();
  }
  std::string Text(const std::string& flag) const { return Has(flag) ? flags.at(flag).back() : ""; }

  std::map<std::string, std::vector<std::string>> flags;  // By their whole names.
  std::vector<std::string> words;                         // All else, in order.
};

// Follows GNU's conventions: --name VALUE and --name=VALUE are the same, flags and words may be
// mixed, a name may be cut to any start that no other has, and only words follow "--". It adds
// --help, -h and --version to `flags`, in which a name may be repeated. A failure is
// kInvalidArgument, and names the argument.
StatusOr<Arguments> ParseArguments(std::span<const Flag> flags, int argc, const char* const* argv);

// Lines of help, with the flags indented by `indent` and their descriptions starting at `column`.
std::string DescribeFlags(std::span<const Flag> flags, size_t indent, size_t column);

// The same for one term. `description` may have several lines.
std::string DescribeTerm(const std::string& term, const std::string& description, size_t indent,
                         size_t column);

}  // namespace offloadd

#endif  // BASE_FLAGS_H_
