#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

#include "base/handles.h"
#include "base/host.h"
#include "base/numa.h"
#include "client/device/device.h"

namespace offloadd {
namespace {

constexpr int64_t kElementsForAThread = 1 << 24;

class HostDevice final : public Device {
 public:
  StatusOr<Owned> Allocate(int64_t bytes) override {
    ASSIGN_OR_RETURN(Mapping mapping, Mapping::Create(-1, WholePages(bytes)));
    void* data = mapping.data();
    return Owned(std::make_shared<Mapping>(std::move(mapping)), data);
  }
  StatusOr<Owned> NewStream() override { return Owned(); }
  StatusOr<Owned> NewEvent() override { return Owned(); }
  Owned Pin(void* /*host*/, int64_t /*bytes*/) override { return {}; }
  Status CheckPointer(const void* /*pointer*/) override { return {}; }
  std::optional<int> NearestNode() override {
    const std::vector<NumaNode> nodes = NumaNodes("", AllowedCpus());
    return nodes.size() == 1 ? std::optional(nodes[0].id) : std::nullopt;
  }
  bool IsHost() const override { return true; }

  Status Copy(void* to, const void* from, int64_t bytes, Stream /*stream*/) override {
    memcpy(to, from, bytes);
    return {};
  }
  Status Zero(void* to, int64_t bytes, Stream /*stream*/) override {
    memset(to, 0, bytes);
    return {};
  }
  Status Run(std::span<const Move> moves, DType from, DType to, Stream /*stream*/) override {
    int64_t elements = 0;
    for (const Move& move : moves) elements += move.count;
    std::atomic<size_t> next = 0;
    const auto work = [&] {
      for (size_t i = next++; i < moves.size(); i = next++) MoveOnHost(moves[i], from, to);
    };
    // One core cannot use all the memory's speed, and a scan of the weights is long enough to
    // share.
    const int64_t threads = elements < 2 * kElementsForAThread
                                ? 1
                                : std::min<int64_t>({elements / kElementsForAThread,
                                                     std::thread::hardware_concurrency(), 4});
    std::vector<std::jthread> helpers;
    while (std::ssize(helpers) + 1 < threads) helpers.emplace_back(work);
    work();
    return {};
  }

  Status Record(Event /*event*/, Stream /*stream*/) override { return {}; }
  Status WaitOnStream(Stream /*stream*/, Event /*event*/, const char* /*what*/) override {
    return {};
  }
  StatusOr<bool> IsDone(Event /*event*/, const char* /*what*/) override { return true; }
};

}  // namespace

std::unique_ptr<Device> NewHostDevice() { return std::make_unique<HostDevice>(); }

}  // namespace offloadd
