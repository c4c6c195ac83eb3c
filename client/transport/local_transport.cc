#include <thread>

#include "client/transport/transport.h"
#include "proto/limits.h"
#include "proto/socket.h"
#include "proto/text.h"

namespace offloadd {
namespace {

constexpr Seconds kStartPatience(30);

// The windows are the daemon's slots themselves.
class LocalTransport final : public Transport {
 public:
  LocalTransport(Address address, MessageSocket socket, Device& device, Seconds timeout)
      : address_(std::move(address)),
        socket_(std::move(socket)),
        device_(device),
        timeout_(timeout) {}
  ~LocalTransport() override { socket_.Shutdown(); }

  using Transport::Open;

  Status Call(const wire::Request& request, wire::Reply& reply) override {
    return Exchange(request, reply, nullptr);
  }

  Status Add(const wire::Request& add, int64_t /*largest_slice_bytes*/) override {
    wire::Reply reply;
    UniqueFd fd;
    RETURN_IF_ERROR(Exchange(add, reply, &fd));
    StatusOr<Mapping> mapping = SystemError(EMFILE, "cannot receive the exchange buffer");
    if (fd.valid()) mapping = Mapping::Create(fd.get(), WholePages(add.add().exchange_bytes()));
    if (!mapping.ok()) {
      RETURN_IF_ERROR(SendRetract());
      return mapping.status();
    }
    // The pages exist. This maps them all at once, instead of one fault each in the first step.
    madvise(mapping->data(), mapping->size(), MADV_POPULATE_WRITE);
    Owned pinning = device_.Pin(mapping->data(), mapping->size());
    extents_.push_back({*std::move(mapping), std::move(pinning)});
    return {};
  }

  Status Retract() override {
    extents_.pop_back();
    return SendRetract();
  }

  char* Window(const SlotRange& slice, int /*buffer*/) override {
    return extents_[slice.extent].mapping.data() + slice.offset;
  }
  Status Upload(const SlotRange& /*range*/, const char* /*window*/) override { return {}; }
  Status Download(const SlotRange& /*range*/, char* /*window*/) override { return {}; }
  void Cancel() override { socket_.Shutdown(); }

 private:
  Status Exchange(const wire::Request& request, wire::Reply& reply, UniqueFd* fd) {
    Status status = socket_.Send(request, timeout_);
    if (status.ok()) status = socket_.Receive(reply, timeout_, fd);
    if (status.ok()) return StatusOf(reply);
    socket_.Shutdown();
    return request.has_open() ? absl::UnavailableError(status.message()) : Lost(address_, status);
  }

  const Address address_;
  MessageSocket socket_;
  Device& device_;
  const Seconds timeout_;
  std::vector<PinnedMapping> extents_;
};

StatusOr<std::unique_ptr<Transport>> TryConnect(const Address& address, const wire::Open& open,
                                                Device& device, Seconds timeout) {
  ASSIGN_OR_RETURN(MessageSocket socket,
                   MessageSocket::Connect(DescriptorSocketPath(address.socket)));
  auto transport = std::make_unique<LocalTransport>(address, std::move(socket), device, timeout);
  RETURN_IF_ERROR(transport->Open(open));
  return transport;
}

}  // namespace

StatusOr<std::unique_ptr<Transport>> ConnectLocal(const Address& address, const wire::Open& open,
                                                  Device& device, Seconds timeout) {
  auto transport = TryConnect(address, open, device, timeout);
  // More than one try, since an idle daemon may be leaving, or another rank's may be starting.
  const Clock::time_point start = Clock::now();
  for (int tries = 0; address.on_demand && absl::IsUnavailable(transport.status()) &&
                      Clock::now() - start < kStartPatience;
       ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20 * tries));
    RETURN_IF_ERROR(StartDaemon(address.socket));
    transport = TryConnect(address, open, device, timeout);
  }
  if (!absl::IsUnavailable(transport.status())) return transport;
  return Error(absl::StatusCode::kUnavailable, "no daemon answers at ",
               Printable(address.ToString()), " (", transport.status().message(),
               "): start one with offloadd --socket PATH");
}

}  // namespace offloadd
