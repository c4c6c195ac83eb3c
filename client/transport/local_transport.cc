#include "client/transport/transport.h"

namespace offloadd {
namespace {

// The windows are the daemon's slots themselves.
class LocalTransport final : public Transport {
 public:
  LocalTransport(std::unique_ptr<ReconnectingSession> session, Device& device)
      : Transport(std::move(session)), device_(device) {}

  Status Call(const wire::Request& request, wire::Reply& reply) override {
    return session().Call(request, reply);
  }

  Status Add(const wire::Request& add, int64_t /*largest_slice_bytes*/) override {
    wire::Reply reply;
    UniqueFd fd;
    RETURN_IF_ERROR(session().Call(add, reply, &fd));
    StatusOr<Mapping> mapping = SystemError(EMFILE, "cannot receive the exchange buffer");
    if (fd.valid()) mapping = Mapping::Create(fd.get(), WholePages(add.add().exchange_bytes()));
    if (!mapping.ok()) {
      RETURN_IF_ERROR(SendRetract(add.add().number()));
      return mapping.status();
    }
    // The pages exist. This maps them all at once, instead of one fault each in the first step.
    madvise(mapping->data(), mapping->size(), MADV_POPULATE_WRITE);
    Owned pinning = device_.Pin(mapping->data(), mapping->size());
    extents_.push_back({*std::move(mapping), std::move(pinning)});
    return {};
  }

  Status Retract(int64_t number) override {
    extents_.pop_back();
    return SendRetract(number);
  }

  char* Window(const SlotRange& slice, int /*buffer*/) override {
    return extents_[slice.extent].mapping.data() + slice.offset;
  }
  Status Upload(const SlotRange& /*range*/, const char* /*window*/) override { return {}; }
  Status Download(const SlotRange& /*range*/, char* /*window*/) override { return {}; }

 private:
  Device& device_;
  std::vector<PinnedMapping> extents_;
};

}  // namespace

std::unique_ptr<Transport> NewLocalTransport(std::unique_ptr<ReconnectingSession> session,
                                             Device& device) {
  return std::make_unique<LocalTransport>(std::move(session), device);
}

}  // namespace offloadd
