#include "tests/sim/sabotage.h"

#include <mutex>
#include <utility>

// The real CUDA device, under another name.
#define NewCudaDevice NewIntactDevice
#include "client/device/cuda_device.cc"  // NOLINT(bugprone-suspicious-include)
#undef NewCudaDevice

namespace offloadd {
namespace {

std::mutex mutex;
std::string removed;
std::set<std::string> seen;
std::vector<Owned> never_unpinned;

bool Keeps(const char* safeguard) {
  const std::lock_guard lock(mutex);
  seen.insert(safeguard);
  return removed != safeguard;
}

thread_local int work_until_failure = 0;

Status CountWork() {
  const bool fails = work_until_failure > 0 && --work_until_failure == 0;
  return fails ? absl::ResourceExhaustedError("a simulated lack of memory") : Status();
}

class Sabotaged final : public Device {
 public:
  explicit Sabotaged(std::unique_ptr<Device> intact) : intact_(std::move(intact)) {}

  Owned Pin(void* host, int64_t bytes) override {
    Owned pinning = Keeps(sim::kPinning) ? intact_->Pin(host, bytes) : Owned();
    if (Keeps(sim::kUnpinning)) return pinning;
    const std::lock_guard lock(mutex);
    return never_unpinned.emplace_back(pinning);
  }
  Status WaitOnStream(Stream stream, Event event, const char* what) override {
    return Keeps(what) ? intact_->WaitOnStream(stream, event, what) : Status();
  }
  StatusOr<bool> IsDone(Event event, const char* what) override {
    return Keeps(what) ? intact_->IsDone(event, what) : true;
  }

  StatusOr<Owned> Allocate(int64_t bytes) override { return intact_->Allocate(bytes); }
  StatusOr<Owned> NewStream() override { return intact_->NewStream(); }
  StatusOr<Owned> NewEvent() override { return intact_->NewEvent(); }
  Status CheckPointer(const void* pointer) override { return intact_->CheckPointer(pointer); }
  std::optional<int> NearestNode() override { return intact_->NearestNode(); }
  Status Copy(void* to, const void* from, int64_t bytes, Stream stream) override {
    RETURN_IF_ERROR(CountWork());
    return intact_->Copy(to, from, bytes, stream);
  }
  Status Zero(void* to, int64_t bytes, Stream stream) override {
    RETURN_IF_ERROR(CountWork());
    return intact_->Zero(to, bytes, stream);
  }
  Status Run(std::span<const Move> moves, DType from, DType to, Stream stream) override {
    RETURN_IF_ERROR(CountWork());
    return intact_->Run(moves, from, to, stream);
  }
  Status Record(Event event, Stream stream) override { return intact_->Record(event, stream); }

 private:
  const std::unique_ptr<Device> intact_;
};

}  // namespace

StatusOr<std::unique_ptr<Device>> NewCudaDevice(int index, bool pins) {
  ASSIGN_OR_RETURN(auto intact, NewIntactDevice(index, pins));
  return std::make_unique<Sabotaged>(std::move(intact));
}

void sim::Remove(const std::string& safeguard) { removed = safeguard; }
bool sim::FailWork(int nth) { return std::exchange(work_until_failure, nth) == 0; }
std::set<std::string> sim::SafeguardsSeen() { return seen; }

}  // namespace offloadd
