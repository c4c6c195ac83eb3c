#include "client/device/device.h"
#include "proto/handles.h"

namespace offloadd {
namespace {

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

  Status Copy(void* to, const void* from, int64_t bytes, Stream /*stream*/) override {
    memcpy(to, from, bytes);
    return {};
  }
  Status Zero(void* to, int64_t bytes, Stream /*stream*/) override {
    memset(to, 0, bytes);
    return {};
  }
  Status Run(std::span<const Move> moves, DType from, DType to, Stream /*stream*/) override {
    for (const Move& move : moves) MoveOnHost(move, from, to);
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
