// Strict access to JSON from a file. Each function throws a std::exception that says what is wrong.
#ifndef STORAGE_CHECKPOINT_JSON_H_
#define STORAGE_CHECKPOINT_JSON_H_

#include <nlohmann/json.hpp>
#include <stdexcept>

#include "absl/strings/str_format.h"
#include "proto/limits.h"
#include "storage/checkpoint/checked_file.h"

namespace offloadd {

using Json = nlohmann::json;

inline void Require(bool condition, const std::string& otherwise) {
  if (!condition) throw std::invalid_argument(otherwise);
}

// Nesting is bounded, since each level costs a hundred times its one byte.
inline Json ParseJson(std::string_view text) {
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    i += quoted && c == '\\' ? 1 : 0;
    quoted ^= c == '"';
    if (!quoted && (c == '[' || c == '{') && ++depth > 16) Require(false, "it is nested too deep");
    if (!quoted && (c == ']' || c == '}')) --depth;
  }
  return Json::parse(text);
}

inline int64_t CountOf(const Json& value, int64_t most = kMaxSteps) {
  if (!value.is_number_unsigned() || value.get<uint64_t>() > static_cast<uint64_t>(most)) {
    throw std::invalid_argument("a count is not a whole number, or is out of range");
  }
  return value.get<int64_t>();
}

inline const Json::array_t& ListOf(const Json& value) {
  return value.get_ref<const Json::array_t&>();
}

// As manifests and records list a file.
inline Json DigestJson(const FileDigest& digest) {
  std::string checksums;
  for (const uint64_t checksum : digest.checksums) {
    absl::StrAppendFormat(&checksums, "%016x", checksum);
  }
  return {{"bytes", digest.bytes}, {"checksums", checksums}};
}

}  // namespace offloadd

#endif  // STORAGE_CHECKPOINT_JSON_H_
