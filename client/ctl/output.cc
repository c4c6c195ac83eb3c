#include "client/ctl/output.h"

#include <algorithm>
#include <clocale>
#include <cmath>
#include <cwchar>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "base/text.h"

namespace offloadd {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

OrderedJson ItemOf(const Message& message, const FieldDescriptor* field, int i) {
  const auto& get = *message.GetReflection();
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return ToJson(get.GetRepeatedMessage(message, field, i));
    case FieldDescriptor::CPPTYPE_STRING:
      return get.GetRepeatedString(message, field, i);
    case FieldDescriptor::CPPTYPE_FLOAT:
      return get.GetRepeatedFloat(message, field, i);
    default:
      return get.GetRepeatedInt64(message, field, i);
  }
}

OrderedJson ValueOf(const Message& message, const FieldDescriptor* field) {
  const auto& get = *message.GetReflection();
  if (field->is_repeated()) {
    OrderedJson list = OrderedJson::array();
    for (int i = 0; i < get.FieldSize(message, field); ++i)
      list.push_back(ItemOf(message, field, i));
    return list;
  }
  if (field->has_presence() && !get.HasField(message, field)) return {};
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_BOOL:
      return get.GetBool(message, field);
    case FieldDescriptor::CPPTYPE_INT32:
      return get.GetInt32(message, field);
    case FieldDescriptor::CPPTYPE_INT64:
      return get.GetInt64(message, field);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return get.GetDouble(message, field);
    case FieldDescriptor::CPPTYPE_STRING:
      return get.GetString(message, field);
    default:
      return ToJson(get.GetMessage(message, field));
  }
}

// With no locale set, as over plain ssh or in a container, the terminal most likely takes UTF-8.
bool TerminalTakesUtf8() {
  for (const char* name : {"LC_ALL", "LC_CTYPE", "LANG"}) {
    const std::string value = absl::AsciiStrToLower(Variable(name));
    if (!value.empty()) return absl::StrContains(value, "utf");
  }
  return true;
}

}  // namespace

// Protobuf's own JSON would put every int64 in quotes.
OrderedJson ToJson(const Message& message) {
  OrderedJson object = OrderedJson::object();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor* field = message.GetDescriptor()->field(i);
    object[field->name()] = ValueOf(message, field);
  }
  return object;
}

std::string Dump(const OrderedJson& json, int indent) {
  return json.dump(indent, ' ', true, OrderedJson::error_handler_t::replace) + "\n";
}

int WidthOf(std::string_view text) {
  [[maybe_unused]] static const char* const locale = setlocale(LC_CTYPE, "C.UTF-8");
  int width = 0;
  for (mbstate_t state = {}; !text.empty();) {
    wchar_t letter = 0;
    const size_t size = mbrtowc(&letter, text.data(), text.size(), &state);
    const bool whole = size > 0 && size <= text.size();
    width += whole ? std::abs(wcwidth(letter)) : 1;
    text.remove_prefix(whole ? size : 1);
  }
  return width;
}

std::string Clipped(std::string text, int width) {
  if (WidthOf(text) <= width) return text;
  text.resize(std::min<size_t>(text.size(), 4 * std::max(width, 0)));
  while (!text.empty() && (!IsUtf8(text) || WidthOf(text) >= width)) text.pop_back();
  return text + "~";
}

std::string Aligned(Table table) {
  std::vector<int> widths;
  for (auto& row : table) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = Printable(row[i]);
      widths[i] = std::max(widths[i], WidthOf(row[i]));
    }
  }
  std::string text;
  for (const auto& row : table) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i)
      line += row[i] + std::string(widths[i] - WidthOf(row[i]) + 2, ' ');
    absl::StrAppend(&text, absl::StripTrailingAsciiWhitespace(line), "\n");
  }
  return text;
}

std::string Rounded(double value) {
  return std::isnan(value) ? "nan" : absl::StrFormat("%.4g", value);
}

std::string FormatCount(double count) {
  for (const auto& [unit, letter] : {std::pair(1e12, "T"), {1e9, "B"}, {1e6, "M"}, {1e3, "K"}}) {
    if (count >= 0.9995 * unit) return absl::StrFormat("%.3g%s", count / unit, letter);
  }
  return absl::StrCat(count);
}

std::string Sparkline(const std::vector<double>& values, bool from_zero) {
  constexpr const char* kBars[] = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  double least = from_zero ? 0 : INFINITY, most = -INFINITY;
  for (const double value : values) {
    if (!std::isfinite(value)) continue;
    least = std::min(least, value);
    most = std::max(most, value);
  }
  const bool utf8 = TerminalTakesUtf8();
  std::string line;
  for (const double value : values) {
    if (!std::isfinite(value)) {
      line += 'x';
      continue;
    }
    const auto level = std::lround(most > least ? 7 * (value - least) / (most - least) : 0);
    line += utf8 ? kBars[level] : std::string(1, "_.-:=+*#"[level]);
  }
  return line;
}

}  // namespace offloadd
