// One rank's part of a save, on a thread of its own.
#ifndef CLIENT_JOB_BACKGROUND_SAVE_H_
#define CLIENT_JOB_BACKGROUND_SAVE_H_

#include <future>
#include <memory>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "client/transport/shard_reader.h"
#include "storage/checkpoint/writer.h"

namespace offloadd {

// It takes the daemon's values and writes them as the trainer's user, so the daemon never opens, or
// waits on, a client's file.
//
// It owns its thread, its session and its files, and needs nothing of the job. Thread-safe. A
// failure leaves the job and any earlier checkpoint as they were.
class BackgroundSave {
 public:
  // `writer` has joined its data folder.
  BackgroundSave(ShardReader reader, std::unique_ptr<CheckpointWriter> writer,
                 wire::Prepare settings, std::string folder);
  ~BackgroundSave() { result_.wait(); }

  // A failure is kFileError.
  Status Wait() const { return std::shared_future(result_).get(); }

  // The same, but it calls Cancel if the caller's flag is set.
  Status Wait(const WaitLimit& wait_limit);

  // Stops waiting for other ranks.
  void Cancel() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  Status Run(ShardReader reader, CheckpointWriter& writer, wire::Prepare settings,
             const std::string& folder) ABSL_LOCKS_EXCLUDED(mutex_);

  // The save's thread uses the writer without the lock, and drops it at the end, which unlocks the
  // folder. Other threads only cancel it.
  absl::Mutex mutex_;
  std::unique_ptr<CheckpointWriter> writer_ ABSL_GUARDED_BY(mutex_);
  std::shared_future<Status> result_;
};

// Any failure but a lost peer's, as that of a save which has left the job as it was.
Status SaveFailure(const std::string& folder, const Status& why);

}  // namespace offloadd

#endif  // CLIENT_JOB_BACKGROUND_SAVE_H_
