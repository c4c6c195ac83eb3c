#ifndef SERVER_RUNTIME_IDLE_WORK_H_
#define SERVER_RUNTIME_IDLE_WORK_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "server/runtime/pool.h"

namespace offloadd {

// Tasks that run only while the pool has nothing else to do, and that their owner can pause in
// order to have their data to itself. It starts paused. One thread at a time.
class IdleWork {
 public:
  // `next` chooses a task, and never runs beside itself. `run` runs on several threads at once.
  IdleWork(Pool& pool, std::function<std::optional<int64_t>()> next,
           std::function<void(int64_t)> run);
  ~IdleWork() { Pause(); }
  IdleWork(const IdleWork&) = delete;
  IdleWork& operator=(const IdleWork&) = delete;

  // Tasks run until `next` has none, or until the next pause.
  void Resume();

  // Waits for the tasks that have begun. Neither function is called after that.
  void Pause();

 private:
  struct Shared;  // With the functions that are queued in the pool, which may outlive this.
  static void RunOne(const std::shared_ptr<Shared>& shared);

  const std::shared_ptr<Shared> shared_;
};

}  // namespace offloadd

#endif  // SERVER_RUNTIME_IDLE_WORK_H_
