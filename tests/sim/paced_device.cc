#include "tests/sim/paced_device.h"

#include <algorithm>
#include <vector>

#include "client/device/device.h"

namespace offloadd {
namespace {

std::vector<std::span<char>>& Pinned() {
  static std::vector<std::span<char>> pinned;
  return pinned;
}

class PacedDevice final : public Device {
 public:
  StatusOr<Owned> Allocate(int64_t bytes) override { return host_->Allocate(bytes); }
  StatusOr<Owned> NewStream() override { return std::make_shared<sim::Pace>(); }
  StatusOr<Owned> NewEvent() override { return std::make_shared<sim::Pace>(); }
  Status CheckPointer(const void* /*pointer*/) override { return {}; }
  std::optional<int> NearestNode() override { return std::nullopt; }

  Owned Pin(void* host, int64_t bytes) override {
    Pinned().emplace_back(static_cast<char*>(host), bytes);
    return {};
  }

  Status Copy(void* to, const void* from, int64_t bytes, Stream stream) override {
    if (!IsPinned(to) && !IsPinned(from)) memcpy(to, from, bytes);
    return Queue(stream, bytes / sim::kLinkBytesPerSecond);
  }
  Status Zero(void* /*to*/, int64_t bytes, Stream stream) override {
    return Queue(stream, bytes / sim::kDeviceBytesPerSecond);
  }
  Status Run(std::span<const Move> moves, DType from, DType to, Stream stream) override {
    int64_t bytes = 0;
    for (const Move& move : moves)
      bytes += move.count * (SizeOf(from) + (move.to == nullptr ? 0 : SizeOf(to)));
    return Queue(stream, bytes / sim::kDeviceBytesPerSecond);
  }

  Status Record(Event event, Stream stream) override {
    PaceOf(event).Follow(PaceOf(stream).over());
    return {};
  }
  Status WaitOnStream(Stream stream, Event event, const char* /*what*/) override {
    PaceOf(stream).Follow(PaceOf(event).over());
    return {};
  }
  StatusOr<bool> IsDone(Event event, const char* /*what*/) override {
    return PaceOf(event).over() <= Clock::now();
  }

 private:
  sim::Pace& PaceOf(void* handle) {
    return handle == nullptr ? default_stream_ : *static_cast<sim::Pace*>(handle);
  }
  Status Queue(Stream stream, double seconds) {
    PaceOf(stream).Queue(sim::kLaunchSeconds + seconds);
    return {};
  }
  static bool IsPinned(const void* pointer) {
    return std::ranges::any_of(Pinned(), [&](std::span<char> range) {
      return pointer >= range.data() && pointer < range.data() + range.size();
    });
  }

  const std::unique_ptr<Device> host_ = NewHostDevice();
  sim::Pace default_stream_;
};

}  // namespace

std::vector<std::span<char>> sim::PinnedMemory() { return Pinned(); }

StatusOr<std::unique_ptr<Device>> NewCudaDevice(int /*index*/, bool /*pins*/) {
  return std::make_unique<PacedDevice>();
}

}  // namespace offloadd
