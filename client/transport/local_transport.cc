#include <optional>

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
    auto slots = MapAndPin(fd, WholePages(add.add().exchange_bytes()));
    if (!slots.ok()) {
      RETURN_IF_ERROR(SendRetract(add.add().number()));
      return slots.status();
    }
    extents_.push_back({*std::move(slots)});
    return {};
  }

  Status Retract(int64_t number) override {
    extents_.pop_back();
    return SendRetract(number);
  }

  char* Window(const SlotRange& slice, int /*buffer*/) override {
    return extents_[slice.extent].slots.mapping.data() + slice.offset;
  }
  Status Upload(const SlotRange& /*range*/, const char* /*window*/) override { return {}; }
  Status Download(const SlotRange& /*range*/, char* /*window*/) override { return {}; }

  bool WindowsAreSlots() const override { return true; }

  Status FollowSpares(const wire::Reply& expected) override {
    for (int number = 0; number < std::ssize(extents_); ++number) {
      Extent& extent = extents_[number];
      const uint64_t token = number < expected.spares_size() ? expected.spares(number) : 0;
      if (token == extent.spare_token) continue;
      extent.spare.reset();
      extent.spare_token = expected.lends_spares() ? token : 0;
      if (extent.spare_token == 0) continue;
      wire::Request request;
      wire::Reply reply;
      UniqueFd fd;
      request.mutable_share_spare()->set_extent(number);
      RETURN_IF_ERROR(session().Call(request, reply, &fd));
      auto spare = MapAndPin(fd, extent.slots.mapping.size());
      if (spare.ok()) extent.spare = *std::move(spare);
    }
    return {};
  }

  char* SpareWindow(const SlotRange& slice) override {
    const std::optional<PinnedMapping>& spare = extents_[slice.extent].spare;
    return spare ? spare->mapping.data() + slice.offset : nullptr;
  }

 private:
  struct Extent {
    PinnedMapping slots;
    std::optional<PinnedMapping> spare;
    uint64_t spare_token = 0;
  };

  StatusOr<PinnedMapping> MapAndPin(const UniqueFd& fd, int64_t bytes) {
    if (!fd.valid()) return SystemError(EMFILE, "cannot receive the exchange buffer");
    ASSIGN_OR_RETURN(Mapping mapping, Mapping::Create(fd.get(), bytes));
    // The pages exist. This maps them all at once, instead of one fault each in the first step.
    madvise(mapping.data(), mapping.size(), MADV_POPULATE_WRITE);
    Owned pinning = device_.Pin(mapping.data(), mapping.size());
    return PinnedMapping{std::move(mapping), std::move(pinning)};
  }

  Device& device_;
  std::vector<Extent> extents_;
};

}  // namespace

std::unique_ptr<Transport> NewLocalTransport(std::unique_ptr<ReconnectingSession> session,
                                             Device& device) {
  return std::make_unique<LocalTransport>(std::move(session), device);
}

}  // namespace offloadd
