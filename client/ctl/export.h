// offloadctl export: whole weights, from a checkpoint or from a live job.
#ifndef CLIENT_CTL_EXPORT_H_
#define CLIENT_CTL_EXPORT_H_

#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "kernels/dtype.h"

namespace offloadd {

struct ExportOptions {
  std::string source;                  // A checkpoint's folder, or a job.
  std::string target;                  // See WeightsFile::Create.
  std::vector<std::string> addresses;  // Of all the daemons that hold the job.
  std::optional<DType> dtype;
  std::optional<int> stage;
  bool force = false;    // See WeightsFile::Finish.
  bool average = false;  // In place of the master.
};

struct Exported {
  std::string path;
  bool live = false;
  int64_t step = 0;
  int64_t tensors = 0;
  int64_t bytes = 0;
};

StatusOr<Exported> Export(const ExportOptions& options);

}  // namespace offloadd

#endif  // CLIENT_CTL_EXPORT_H_
