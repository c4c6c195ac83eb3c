#ifndef CLIENT_CTL_MODEL_SIZE_H_
#define CLIENT_CTL_MODEL_SIZE_H_

#include <string>

#include "base/status.h"

namespace offloadd {

struct ModelSize {
  // Takes a count such as "7B", "124M" or "1.5e9".
  static StatusOr<ModelSize> OfCount(const std::string& text);

  // Also a safetensors file or a folder of them, of which it reads only the headers, and a
  // config.json or a folder that has no more than that.
  static StatusOr<ModelSize> Of(const std::string& text);

  int64_t parameters = 0;
  int64_t tensors = 0, largest = 0;  // Zero for a count.
};

}  // namespace offloadd

#endif  // CLIENT_CTL_MODEL_SIZE_H_
