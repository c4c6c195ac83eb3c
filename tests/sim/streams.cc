// The simulation's devices, streams and events.
#include <atomic>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <random>
#include <thread>
#include <utility>

#include "tests/sim/simulation.h"

namespace sim = offloadd::sim;

namespace {

sim::Settings settings;
std::mutex violations_mutex;
std::vector<std::string> violations;
std::atomic<uint32_t> streams_made[sim::kDevices];
std::atomic<int> live_handles = 0;
thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

struct Counted {
  Counted() { ++live_handles; }
  ~Counted() { --live_handles; }
};

}  // namespace

// The seed makes some streams far slower than others, which is what brings a missing wait to light.
struct CUstream_st : Counted {
  CUstream_st() : thread([this, number = streams_made[device]++] { Serve(number); }) {}
  ~CUstream_st() {
    Push({});
    thread.join();
  }

  // `done`, if given, is fulfilled once the stream no longer counts the work as queued.
  void Push(std::function<void()> work, std::promise<void> done = {}) {
    const std::lock_guard lock(mutex);
    queue.emplace_back(std::move(work), std::move(done));
    pushed.notify_one();
  }

  std::shared_future<void> Mark() {
    std::promise<void> done;
    std::shared_future<void> reached = done.get_future();
    Push([] {}, std::move(done));
    return reached;
  }

  void Serve(uint32_t number) {
    std::seed_seq seeds = {settings.seed, static_cast<uint32_t>(device), number};
    std::mt19937 random(seeds);
    const bool slow = random() % 3 == 0;
    current_device = device;
    std::unique_lock lock(mutex);
    while (true) {
      pushed.wait(lock, [&] { return !queue.empty(); });
      auto& [work, done] = queue.front();
      if (!work) return;
      lock.unlock();
      if (random() % (slow ? 4 : 32) == 0) {
        std::this_thread::sleep_for(std::chrono::microseconds(random() % (slow ? 1000 : 300)));
      }
      work();
      lock.lock();
      std::promise<void> fulfilled = std::move(done);
      queue.pop_front();
      fulfilled.set_value();
    }
  }

  const int device = current_device;
  std::mutex mutex;
  std::condition_variable pushed;
  std::deque<std::pair<std::function<void()>, std::promise<void>>> queue;
  std::thread thread;
};

struct CUevent_st : Counted {
  std::shared_future<void> Latest() {
    const std::lock_guard lock(mutex);
    return latest;
  }
  const int device = current_device;
  std::mutex mutex;
  std::shared_future<void> latest;  // Not valid before the first record, which counts as complete.
};

namespace offloadd::sim {

void Begin(Settings given) {
  settings = given;
  violations.clear();
  for (auto& count : streams_made) count = 0;
  BeginMemory();
}

Report End() {
  Report report;
  EndMemory(report);
  if (live_handles != 0) Violation("a stream or an event has leaked");
  report.violations = violations;
  return report;
}

void Violation(const std::string& what) {
  const std::lock_guard lock(violations_mutex);
  if (violations.size() < 10) violations.push_back(what);
}

const Settings& CurrentSettings() { return settings; }
int CurrentDevice() { return current_device; }
cudaError_t Fail(cudaError_t error) { return last_error = error; }

void CheckStream(cudaStream_t stream, int device) {
  if (stream->device != device) Violation("a stream of another device was used");
  if (last_error != cudaSuccess) Violation("an error was left for a later call to find");
}

void Enqueue(cudaStream_t stream, std::function<void()> work) { stream->Push(std::move(work)); }

bool IsIdle(cudaStream_t stream) {
  const std::lock_guard lock(stream->mutex);
  return stream->queue.empty();
}

}  // namespace offloadd::sim

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char* cudaGetErrorString(cudaError_t /*error*/) { return "a simulated error"; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = sim::kDevices;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int device) {
  return snprintf(id, size, "FFFF:%02X:00.0", device) < size ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaSetDevice(int device) {
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = *greatest = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  if (flags != cudaStreamNonBlocking)
    sim::Violation("a stream would synchronize with the default one");
  *stream = new CUstream_st;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  stream->Mark().wait();
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  if (auto reached = event->Latest(); reached.valid()) stream->Push([reached] { reached.wait(); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  sim::CheckStream(stream, event->device);
  const std::lock_guard lock(event->mutex);
  event->latest = stream->Mark();
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const auto reached = event->Latest();
  const bool done =
      !reached.valid() || reached.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  if (!done) std::this_thread::yield();
  return done ? cudaSuccess : cudaErrorNotReady;
}
