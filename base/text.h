// Users' text and byte counts in messages, logs and terminals.
#ifndef BASE_TEXT_H_
#define BASE_TEXT_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "base/status.h"

namespace offloadd {

bool IsUtf8(std::string_view text);

// Escapes all that could steer a terminal or forge a log line: control characters, direction
// overrides and bytes that are not UTF-8.
std::string Printable(std::string_view text);

inline std::string Quoted(std::string_view text) { return "'" + Printable(text) + "'"; }

// "1.50 GiB"
std::string FormatBytes(int64_t bytes);

// Takes "64GiB", "1.5 GB", "512M" (binary, as in systemd) or a plain number.
StatusOr<int64_t> ParseBytes(std::string_view text);

// The first line of a file, without surrounding white space. It must be printable ASCII.
StatusOr<std::string> ReadToken(const std::string& path);

StatusOr<std::string> ReadSmallFile(const std::string& path);

// From the environment. Empty if it is not set.
inline std::string Variable(const char* name) {
  const char* value = getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace offloadd

#endif  // BASE_TEXT_H_
