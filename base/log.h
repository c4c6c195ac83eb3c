#ifndef BASE_LOG_H_
#define BASE_LOG_H_

#include <cstdio>

#include "absl/strings/str_cat.h"

namespace offloadd {

// Set by the daemon when the journal has its standard error. That names it, and takes priorities.
inline bool logs_to_journal = false;

// Set by the daemon, which has a writer that never waits for long.
inline void (*write_log_line)(const std::string& line) = [](const std::string& line) {
  (void)fputs(line.c_str(), stderr);
};

// One line on standard error. Pass users' text through Printable or Quoted. A line that starts with
// "warning: " or "error: " gets that priority.
template <typename... Parts>
void Log(const Parts&... parts) {
  const std::string line = absl::StrCat(parts..., "\n");
  const char* priority = line.starts_with("error: ")     ? "<3>"
                         : line.starts_with("warning: ") ? "<4>"
                                                         : "<6>";
  write_log_line((logs_to_journal ? priority : "offloadd: ") + line);
}

}  // namespace offloadd

#endif  // BASE_LOG_H_
