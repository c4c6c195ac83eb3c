// The header of a safetensors file: its length in 8 bytes, then JSON. The tensors' bytes follow.
#ifndef STORAGE_CHECKPOINT_SAFETENSORS_H_
#define STORAGE_CHECKPOINT_SAFETENSORS_H_

#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace offloadd {

struct SafetensorsEntry {
  std::string name;
  std::string dtype;  // "F32", "BF16" or "F16".
  std::vector<int64_t> shape;
  int64_t begin = 0, end = 0;  // Bytes from the start of the file.
};

inline constexpr int64_t kMaxSafetensorsHeader = 100'000'000;

// Lays the entries out in order, sets their `begin` and `end`, and returns all that precedes the
// first, padded to a multiple of 4096 bytes. Names are distinct, and UTF-8.
StatusOr<std::string> LayOutSafetensors(std::vector<SafetensorsEntry>& entries);

// The JSON of anyone's file, unchecked.
StatusOr<std::string> ReadSafetensorsJson(const std::string& path);

// Checks that the entries fill a file of `file_bytes` exactly, and returns them in its order.
// Takes any bytes. The message of a failure says only what is wrong.
StatusOr<std::vector<SafetensorsEntry>> ParseSafetensors(std::string_view json, int64_t file_bytes);

}  // namespace offloadd

#endif  // STORAGE_CHECKPOINT_SAFETENSORS_H_
