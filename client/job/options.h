// What the caller asks of a job and of a step, once the C API has checked it.
#ifndef CLIENT_JOB_OPTIONS_H_
#define CLIENT_JOB_OPTIONS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "client/device/device.h"
#include "client/runtime/plan.h"
#include "proto/checks.h"
#include "proto/limits.h"

namespace offloadd {

// offload_options says what these mean.
struct JobOptions {
  enum class EarlyUpdate { kAuto, kOn, kOff };

  const UpdateRule& rule() const {
    return RuleOf(static_cast<Algorithm>(algorithm), state_format, average_decay.has_value());
  }

  std::string address;
  Stream stream = nullptr;
  int64_t bucket_elements = kDefaultBucketElements;
  bool accumulate = false;
  bool watch_weights = false;
  bool presharded = false;
  wire::Storage storage = wire::STORAGE_RAM;
  std::string name;
  bool attach = false;  // Take over the daemon's job of that name, if there is one.
  std::string resume_folder;
  std::string nvme_dir;
  wire::Algorithm algorithm = wire::ALGORITHM_ADAM;
  EarlyUpdate early_update = EarlyUpdate::kAuto;
  StateFormat state_format = StateFormat::kFloat32;
  std::optional<double> average_decay;
};

struct StepOptions {
  wire::Prepare prepare;  // Without its sequence number.
  Stream stream = nullptr;
  bool overflowed = false;
};

// A collective call takes a failure in place of a bad argument, so that the other ranks hear of it.
using GivenTensors = StatusOr<std::vector<TensorSpec>>;
using GivenStep = StatusOr<StepOptions>;

}  // namespace offloadd

#endif  // CLIENT_JOB_OPTIONS_H_
