// Giving up a job's device memory for a while: offload_release and offload_reacquire.
#ifndef CLIENT_JOB_DEVICE_MEMORY_H_
#define CLIENT_JOB_DEVICE_MEMORY_H_

#include <cstdint>

#include "client/job/loader.h"
#include "client/pipeline/pipeline.h"

namespace offloadd {

// Frees the bucket buffers, and sets the weights from the master after the caller has freed those.
//
// It borrows what it is made from. One thread at a time. A refusal changes nothing, and any other
// failure ends the job.
class DeviceMemory {
 public:
  DeviceMemory(JobContext& context, RankExchange& exchange, const Plan& plan, Pipeline& pipeline,
               EditTracker& edits, Loader& loader)
      : context_(context),
        exchange_(exchange),
        plan_(plan),
        pipeline_(pipeline),
        edits_(edits),
        loader_(loader) {}

  Status Release(bool weights_too, Stream stream);
  Status Reacquire(Stream stream);

  // Comes before every call that would use the buffers or the weights.
  Status CheckHeld() const;

 private:
  JobContext& context_;
  RankExchange& exchange_;
  const Plan& plan_;
  Pipeline& pipeline_;
  EditTracker& edits_;
  Loader& loader_;

  bool is_released_ = false, weights_are_released_ = false;
  int64_t buffer_bytes_ = 0;  // Of each buffer that was freed.
};

}  // namespace offloadd

#endif  // CLIENT_JOB_DEVICE_MEMORY_H_
