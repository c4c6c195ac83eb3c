#ifndef CLIENT_RUNTIME_BACKGROUND_WORKER_H_
#define CLIENT_RUNTIME_BACKGROUND_WORKER_H_

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "base/adaptive_wait.h"
#include "base/status.h"

namespace offloadd {

// The job's one background thread. It waits for copies and for the daemon so that the trainer need
// not. Errands run in order, and none runs after one has failed. The queue never holds more errands
// than the plan has buckets.
class Courier {
 public:
  using Ticket = int64_t;  // Zero stands for no errand.

  Courier() : thread_([this] { Serve(); }) {}
  ~Courier() { Stop(); }

  Ticket Post(std::function<Status()> errand) {
    const std::lock_guard lock(mutex_);
    errands_.push_back(std::move(errand));
    posted_.notify_one();
    return ++last_ticket_;
  }

  Ticket last_ticket() const { return last_ticket_; }

  // Whether that errand is over, after waiting up to `patience`; or the failure of any errand.
  StatusOr<bool> IsOver(Ticket ticket, Seconds patience) {
    std::unique_lock lock(mutex_, std::defer_lock);
    const auto block = [&] {
      lock.lock();
      wanted_ = ticket;
      return finished_.wait_for(lock, patience, [&] { return over_ >= ticket || !status_.ok(); });
    };
    const bool over =
        over_ >= ticket ? block() : caller_wait_.Wait([&] { return over_ >= ticket; }, block);
    RETURN_IF_ERROR(status_);
    return over;
  }

  // Drops what is queued, and waits for the running errand, which should watch stopping().
  void Stop() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
      posted_.notify_one();
    }
    if (thread_.joinable()) thread_.join();
  }
  bool stopping() const { return stopping_; }

 private:
  void Serve() {
    std::unique_lock lock(mutex_);
    while (status_.ok()) {
      if (errands_.empty()) {
        lock.unlock();
        own_wait_.Wait([&] { return last_ticket_ > over_; },
                       [&] {
                         lock.lock();
                         posted_.wait(lock, [&] { return stopping_ || !errands_.empty(); });
                         return true;
                       });
      }
      if (stopping_) return;
      const std::function<Status()> errand = std::move(errands_.front());
      errands_.pop_front();
      lock.unlock();
      Status status;
      try {
        status = errand();
      } catch (const std::exception& error) {
        status = absl::InternalError(error.what());
      }
      lock.lock();
      // Half a delivery cannot be retried, so no failure here is one that the job survives.
      status_ = Fatal(status);
      if (++over_ >= wanted_ || !status_.ok()) finished_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_, finished_;
  std::deque<std::function<Status()>> errands_;
  std::atomic<Ticket> last_ticket_ = 0, over_ = 0;
  Ticket wanted_ = 0;
  AdaptiveWait caller_wait_, own_wait_;
  Status status_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace offloadd

#endif  // CLIENT_RUNTIME_BACKGROUND_WORKER_H_
