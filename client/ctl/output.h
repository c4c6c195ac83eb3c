// What a command prints.
#ifndef CLIENT_CTL_OUTPUT_H_
#define CLIENT_CTL_OUTPUT_H_

#include <google/protobuf/message.h>

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "base/status.h"

namespace offloadd {

using OrderedJson = nlohmann::ordered_json;

// For people, and for --json. It is printed even if `status` then makes the command fail.
struct Output {
  std::string text;
  OrderedJson json;
  Status status;
};

// With the .proto file's field names, every field present, and null for what is unset or not
// finite.
OrderedJson ToJson(const google::protobuf::Message& message);
std::string Dump(const OrderedJson& json, int indent);

// Aligned columns, as lines. Cells may hold users' text.
using Table = std::vector<std::vector<std::string>>;
std::string Aligned(Table table);

// In a terminal's columns. `text` is Printable.
int WidthOf(std::string_view text);
std::string Clipped(std::string text, int width);

std::string Rounded(double value);      // To four digits.
std::string FormatCount(double count);  // "1.24B"

// A bar for each value, from zero or else from the least. One that is not finite is an "x".
std::string Sparkline(const std::vector<double>& values, bool from_zero);

}  // namespace offloadd

#endif  // CLIENT_CTL_OUTPUT_H_
