#ifndef CLIENT_JOB_BACKGROUND_SAVE_H_
#define CLIENT_JOB_BACKGROUND_SAVE_H_

#include <future>

#include "client/transport/shard_reader.h"
#include "storage/checkpoint/writer.h"

namespace offloadd {

// One rank's part of a save, on a thread of its own. It takes the daemon's values and writes them
// as the trainer's user, so the daemon never opens, or waits on, a client's file. Thread-safe.
class Saving {
 public:
  // `writer` has joined its data folder.
  Saving(ShardReader reader, std::unique_ptr<CheckpointWriter> writer, wire::Prepare settings,
         std::string folder);
  ~Saving() { result_.wait(); }

  // A failure is kFileError.
  Status Wait() const { return std::shared_future(result_).get(); }

  // The same, but it calls Cancel if the caller's flag is set.
  Status Wait(const Patience& patience);

  // Stops waiting for other ranks.
  void Cancel();

 private:
  Status WritePart(ShardReader reader, wire::Prepare settings);

  std::mutex mutex_;
  std::unique_ptr<CheckpointWriter> writer_;  // Dropped at the end, which unlocks the folder.
  std::shared_future<Status> result_;
};

// Any failure but a lost peer's, as that of a save which has left the job as it was.
Status SaveFailure(const std::string& folder, const Status& why);

}  // namespace offloadd

#endif  // CLIENT_JOB_BACKGROUND_SAVE_H_
