// A job's timeline, as a Chrome trace. Without OFFLOADD_TRACE it costs a branch.
#ifndef CLIENT_RUNTIME_TRACE_H_
#define CLIENT_RUNTIME_TRACE_H_

#include <cstdint>
#include <fstream>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "base/clock.h"
#include "base/status.h"

namespace offloadd {

// It owns its file. Thread-safe after Open. A failure to write loses spans, and nothing else.
class Trace {
 public:
  enum class Lane { kTrainer, kWorker, kDaemon };

  // From its creation until it goes. `number` is a tensor's or a bucket's, unless negative.
  class Span {
   public:
    Span(Trace& trace, Lane lane, const char* name, int64_t number = -1)
        : trace_(trace),
          lane_(lane),
          name_(name),
          number_(number),
          start_(trace.on_ ? Clock::now() : Clock::time_point()) {}
    ~Span() {
      if (trace_.on_) trace_.Add(lane_, name_, number_, start_, SecondsSince(start_));
    }

   private:
    Trace& trace_;
    const Lane lane_;
    const char* const name_;
    const int64_t number_;
    const Clock::time_point start_;
  };

  ~Trace();

  // Makes a file in the folder that OFFLOADD_TRACE names, if it is set. Call it before any span.
  // A failure is only a warning: it would be on some ranks alone.
  void Open(int rank, int model_parallel_rank);

  void Add(Lane lane, const char* name, int64_t number, Clock::time_point start, double seconds);

  // Viewers take a file that was cut short here.
  void Flush();

 private:
  static constexpr int64_t kMostSpans = 1'000'000;

  bool on_ = false;
  absl::Mutex mutex_;
  std::ofstream file_ ABSL_GUARDED_BY(mutex_);
  int64_t spans_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace offloadd

#endif  // CLIENT_RUNTIME_TRACE_H_
