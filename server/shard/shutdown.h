#ifndef SERVER_SHARD_SHUTDOWN_H_
#define SERVER_SHARD_SHUTDOWN_H_

#include <atomic>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/notification.h"
#include "server/shard/shard.h"

namespace offloadd {

// Lets the steps that are committed end before the daemon does, and holds new ones back for the
// next daemon. Thread-safe.
class Shutdown {
 public:
  // Waits until those steps are over and their trainers have the weights, or for a few minutes.
  void Run(absl::FunctionRef<std::vector<std::shared_ptr<Shard>>()> shards);

  bool begun() const { return begun_; }

  // Whether a step may be committed. If not, it first waits until Run is over.
  bool AllowsCommit() const;

 private:
  std::atomic<bool> begun_ = false;
  absl::Notification over_;
};

}  // namespace offloadd

#endif  // SERVER_SHARD_SHUTDOWN_H_
