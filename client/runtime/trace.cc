#include "client/runtime/trace.h"

#include <unistd.h>

#include <atomic>

#include "absl/strings/str_format.h"
#include "base/log.h"
#include "base/text.h"
#include "storage/io/files.h"

namespace offloadd {

void Trace::Open(int rank, int model_parallel_rank) {
  const std::string folder = Variable("OFFLOADD_TRACE");
  if (folder.empty()) return;
  static std::atomic<int> jobs = 0;
  const std::string path = absl::StrCat(folder, "/offloadd-", model_parallel_rank, "-", rank, "-",
                                        getpid(), "-", jobs++, ".json");
  const absl::MutexLock lock(&mutex_);
  if (MakeFolders(folder).ok()) file_.open(path);
  on_ = file_.is_open();
  Log(on_ ? "tracing into " : "warning: OFFLOADD_TRACE: cannot create ", Quoted(path));
  const char* const names[] = {"trainer", "library's thread", "daemon"};
  for (int lane = 0; on_ && lane < 3; ++lane) {
    file_ << absl::StrFormat(
        R"(%s{"ph":"M","name":"thread_name","pid":%d,"tid":%d,"args":{"name":"%s"}})",
        lane == 0 ? "[" : ",\n", getpid(), lane, names[lane]);
  }
}

Trace::~Trace() {
  if (on_) file_ << "]\n";
}

void Trace::Add(Lane lane, const char* name, int64_t number, Clock::time_point start,
                double seconds) {
  if (!on_) return;
  const absl::MutexLock lock(&mutex_);
  if (++spans_ > kMostSpans) return;
  file_ << ",\n"
        << absl::StrFormat(R"({"ph":"X","name":"%s","pid":%d,"tid":%d,"ts":%.1f,"dur":%.1f%s})",
                           name, getpid(), static_cast<int>(lane),
                           Seconds(start.time_since_epoch()).count() * 1e6, seconds * 1e6,
                           number < 0 ? "" : absl::StrCat(R"(,"args":{"number":)", number, "}"));
}

void Trace::Flush() {
  if (!on_) return;
  const absl::MutexLock lock(&mutex_);
  file_.flush();
}

}  // namespace offloadd
