#include <algorithm>

#include "client/transport/transport.h"
#include "proto/limits.h"

namespace offloadd {
namespace {

// The windows are a small ring of this process's memory, whose bytes travel in pieces.
class RemoteTransport final : public Transport {
 public:
  RemoteTransport(std::unique_ptr<ReconnectingSession> session, Device& device)
      : Transport(std::move(session)), device_(device) {}

  // Pieces get no reply of their own. This one acknowledges them, and without it all go again.
  Status Call(const wire::Request& request, wire::Reply& reply) override {
    const auto uploads = std::exchange(uploads_, {});
    RETURN_IF_ERROR(session().RunReconnecting([&](Connection& connection) -> Status {
      for (const auto& [range, window] : uploads) RETURN_IF_ERROR(Put(connection, range, window));
      RETURN_IF_ERROR(connection.Send(request));
      return connection.Receive(reply, nullptr);
    }));
    return StatusOf(reply);
  }

  Status Add(const wire::Request& add, int64_t largest_slice_bytes) override {
    const int64_t bytes = WholePages(largest_slice_bytes);
    if (bytes > window_bytes_) {
      ASSIGN_OR_RETURN(Mapping mapping, Mapping::Create(-1, bytes * kBuffers));
      ring_.pinning = device_.Pin(mapping.data(), mapping.size());
      ring_.mapping = std::move(mapping);
      window_bytes_ = bytes;
    }
    wire::Reply reply;
    return Call(add, reply);
  }

  Status Retract(int64_t number) override { return SendRetract(number); }

  char* Window(const SlotRange& /*slice*/, int buffer) override {
    return ring_.mapping.data() + buffer * window_bytes_;
  }

  Status Upload(const SlotRange& range, const char* window) override {
    uploads_.emplace_back(range, window);
    return {};
  }

  Status Download(const SlotRange& range, char* window) override {
    std::vector<wire::Request> requests;
    for (int64_t at = 0; at < range.bytes; at += kMaxPieceBytes) {
      wire::Get& get = *requests.emplace_back().mutable_get();
      get.set_extent(range.extent);
      get.set_offset(range.offset + at);
      get.set_size(std::min(kMaxPieceBytes, range.bytes - at));
    }
    return session().CallAhead(requests, [&](size_t index, const wire::Reply& reply) {
      return CopyData(reply, requests[index].get().size(), window + index * kMaxPieceBytes);
    });
  }

  bool WindowsAreSlots() const override { return false; }
  Status FollowSpares(const wire::Reply& /*reply*/) override { return {}; }
  char* SpareWindow(const SlotRange& /*slice*/) override { return nullptr; }

 private:
  Status Put(Connection& connection, const SlotRange& range, const char* window) {
    wire::Put& put = *put_.mutable_put();
    put.set_extent(range.extent);
    for (int64_t at = 0; at < range.bytes; at += kMaxPieceBytes) {
      put.set_offset(range.offset + at);
      put.mutable_data()->assign(window + at, std::min(kMaxPieceBytes, range.bytes - at));
      RETURN_IF_ERROR(connection.Send(put_));
    }
    return {};
  }

  Device& device_;
  PinnedMapping ring_;
  int64_t window_bytes_ = 0;
  std::vector<std::pair<SlotRange, const char*>> uploads_;
  wire::Request put_;  // It keeps its buffer between pieces.
};

}  // namespace

std::unique_ptr<Transport> NewRemoteTransport(std::unique_ptr<ReconnectingSession> session,
                                              Device& device) {
  return std::make_unique<RemoteTransport>(std::move(session), device);
}

}  // namespace offloadd
