#include "base/text.h"

#include <fcntl.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "base/handles.h"

namespace offloadd {
namespace {

struct Character {
  uint32_t code = 0;
  size_t size = 0;  // Zero if the text does not start with valid UTF-8.
};

Character Decode(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return {lead, 1};
  const size_t size = std::countl_one(lead);
  if (size < 2 || size > 4 || size > text.size()) return {};
  uint32_t code = lead & (0x7F >> size);
  for (size_t i = 1; i < size; ++i) {
    if ((text[i] & 0xC0) != 0x80) return {};
    code = code << 6 | (text[i] & 0x3F);
  }
  constexpr uint32_t kSmallest[] = {0, 0, 0x80, 0x800, 0x10000};
  if (code < kSmallest[size] || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) return {};
  return {code, size};
}

bool Steers(uint32_t code) {
  return code < 0x20 || (code >= 0x7F && code < 0xA0) || (code >= 0x2028 && code <= 0x202E) ||
         (code >= 0x2066 && code <= 0x2069);
}

}  // namespace

bool IsUtf8(std::string_view text) {
  while (!text.empty()) {
    const size_t size = Decode(text).size;
    if (size == 0) return false;
    text.remove_prefix(size);
  }
  return true;
}

std::string Printable(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const auto [code, size] = Decode(text);
    if (size == 0 || Steers(code)) {
      absl::StrAppendFormat(&out, "\\x%02x", static_cast<uint8_t>(text[0]));
      text.remove_prefix(1);
    } else {
      out += text.substr(0, size);
      text.remove_prefix(size);
    }
  }
  return out;
}

std::string FormatBytes(int64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  auto value = static_cast<double>(bytes) / 1024;
  const char* unit = "KMGTPE";
  for (; value >= 1024; ++unit) value /= 1024;
  return absl::StrFormat("%.2f %ciB", value, *unit);
}

StatusOr<int64_t> ParseBytes(std::string_view text) {
  const std::string lower = absl::AsciiStrToLower(std::string(text));
  const size_t split = std::min(lower.find_first_of("kmgtb"), lower.size());
  const std::string unit = lower.substr(split);
  double value = 0;
  bool ok = absl::SimpleAtod(lower.substr(0, split), &value);
  if (!unit.empty() && unit != "b") {
    const std::string suffix = unit.substr(1);
    ok = ok && unit[0] != 'b' && (suffix.empty() || suffix == "b" || suffix == "ib");
    value *= std::pow(suffix == "b" ? 1000 : 1024, std::string_view("kmgt").find(unit[0]) + 1);
  }
  if (!ok || !(value >= 1 && value < 0x1p62)) {
    return Invalid(Quoted(text), " is not a size such as 64GiB or 500MB");
  }
  return static_cast<int64_t>(value);
}

StatusOr<std::string> ReadSmallFile(const std::string& path) {
  const UniqueFd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!fd.valid()) return SystemError(errno, "cannot open ", Quoted(path));
  std::string text;
  char block[4096];
  while (text.size() <= (1 << 20)) {
    const ssize_t size = read(fd.get(), block, sizeof block);
    if (size == 0) return text;
    if (size < 0) return SystemError(errno, "cannot read ", Quoted(path));
    text.append(block, size);
  }
  return Invalid(Quoted(path), " is larger than 1 MiB");
}

StatusOr<std::string> ReadToken(const std::string& path) {
  ASSIGN_OR_RETURN(std::string token, ReadSmallFile(path));
  token = token.substr(0, token.find('\n'));
  if (token.starts_with("\xEF\xBB\xBF")) token.erase(0, 3);
  absl::StripAsciiWhitespace(&token);
  if (token.size() < 16 || token.size() > 1024 ||
      !std::ranges::all_of(token, absl::ascii_isgraph)) {
    return Invalid(Quoted(path), " must start with a line of 16 to 1024 visible ASCII characters");
  }
  return token;
}

}  // namespace offloadd
