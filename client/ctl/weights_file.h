#ifndef CLIENT_CTL_WEIGHTS_FILE_H_
#define CLIENT_CTL_WEIGHTS_FILE_H_

#include <optional>

#include "base/clock.h"
#include "kernels/dtype.h"
#include "proto/checks.h"
#include "storage/checkpoint/checked_file.h"
#include "storage/checkpoint/safetensors.h"

namespace offloadd {

// A safetensors file of whole weights, filled in any order, with a progress bar on a terminal. It
// takes its name only in Finish, and destroying it earlier removes it. One thread at a time. After
// a failure, only destroy it.
class WeightsFile {
 public:
  ~WeightsFile();

  // `path` is the file if it ends in .safetensors, and else its folder. Without a `dtype` each
  // tensor has its own.
  Status Create(const std::string& path, const std::vector<wire::Tensor>& tensors,
                std::optional<DType> dtype);

  Status Write(int64_t tensor, int64_t offset, const char* floats, int64_t count);

  // Without `force`, a file at the path that has other tensors is renamed, and not replaced.
  Status Finish(bool force);

  const std::string& path() const { return path_; }
  int64_t tensors() const { return std::ssize(entries_); }
  int64_t bytes() const { return total_; }

 private:
  void ShowProgress(bool last);

  std::string path_;
  std::optional<File> file_;
  CacheLimiter cache_;
  std::vector<SafetensorsEntry> entries_;
  std::vector<DType> dtypes_;
  std::string narrowed_;
  int64_t written_ = 0, total_ = 0;
  const Clock::time_point start_ = Clock::now();
  Clock::time_point shown_;
};

}  // namespace offloadd

#endif  // CLIENT_CTL_WEIGHTS_FILE_H_
