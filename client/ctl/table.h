#ifndef CLIENT_CTL_TABLE_H_
#define CLIENT_CTL_TABLE_H_

#include <algorithm>
#include <iostream>
#include <string>
#include <vector>

#include "proto/text.h"

namespace offloadd {

using Table = std::vector<std::vector<std::string>>;

// Prints aligned columns. Cells may hold users' text.
inline void Print(Table table) {
  const auto width = [](const std::string& cell) -> size_t {
    return std::ranges::count_if(cell, [](char byte) { return (byte & 0xC0) != 0x80; });
  };
  std::vector<size_t> widths;
  for (auto& row : table) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = Printable(row[i]);
      widths[i] = std::max(widths[i], width(row[i]));
    }
  }
  for (const auto& row : table) {
    for (size_t i = 0; i < row.size(); ++i) {
      std::cout << row[i]
                << (i + 1 < row.size() ? std::string(widths[i] - width(row[i]) + 2, ' ') : "\n");
    }
  }
}

}  // namespace offloadd

#endif  // CLIENT_CTL_TABLE_H_
