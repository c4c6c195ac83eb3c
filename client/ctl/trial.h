// A short job through the library and a daemon, for offloadctl doctor.
#ifndef CLIENT_CTL_TRIAL_H_
#define CLIENT_CTL_TRIAL_H_

#include <string>

#include "absl/functional/function_ref.h"
#include "base/status.h"

namespace offloadd {

struct Trial {
  // The worst relative error against AdamW in fp64, of master, moments and norm.
  double error = 0;
  double bytes_per_second = 0;  // Of the fastest update.
};

// Calls `while_open` once, with the job still there.
StatusOr<Trial> RunTrial(const std::string& address, int64_t parameters, bool on_nvme,
                         absl::FunctionRef<void()> while_open);

// Of threads that only read and write `bytes`, counting both.
StatusOr<double> MeasureBandwidth(int64_t bytes, int threads);

}  // namespace offloadd

#endif  // CLIENT_CTL_TRIAL_H_
