#include <algorithm>

#include "client/transport/transport.h"
#include "proto/limits.h"

namespace offloadd {
namespace {

constexpr int64_t kPiecesAhead = 8;  // Asked for before the first has come.

// The windows are a small ring of this process's memory, whose bytes travel in pieces.
class RemoteTransport final : public Transport {
 public:
  RemoteTransport(std::unique_ptr<Line> line, Device& device)
      : Transport(std::move(line)), device_(device) {}

  // Pieces get no reply of their own. This one acknowledges them, and without it all go again.
  Status Call(const wire::Request& request, wire::Reply& reply) override {
    const auto uploads = std::exchange(uploads_, {});
    RETURN_IF_ERROR(line().Converse([&](Connection& connection) -> Status {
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
    return Call(add, reply_);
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
    Status refusal;
    RETURN_IF_ERROR(line().Converse(
        [&](Connection& connection) { return Get(connection, range, window, refusal); }));
    return refusal;
  }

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

  Status Get(Connection& connection, const SlotRange& range, char* window, Status& refusal) {
    wire::Request request;
    wire::Get& get = *request.mutable_get();
    get.set_extent(range.extent);
    int64_t asked = 0;
    for (int64_t at = 0; at < range.bytes && refusal.ok(); at += kMaxPieceBytes) {
      for (; asked < std::min(range.bytes, at + kPiecesAhead * kMaxPieceBytes);
           asked += kMaxPieceBytes) {
        get.set_offset(range.offset + asked);
        get.set_size(std::min(kMaxPieceBytes, range.bytes - asked));
        RETURN_IF_ERROR(connection.Send(request));
      }
      RETURN_IF_ERROR(connection.Receive(reply_, nullptr));
      refusal = StatusOf(reply_);
      if (std::ssize(reply_.data()) == std::min(kMaxPieceBytes, range.bytes - at)) {
        reply_.data().copy(window + at, reply_.data().size());
      } else {
        refusal.Update(absl::InternalError("the daemon sent a piece of the wrong size"));
      }
    }
    return {};
  }

  Device& device_;
  PinnedMapping ring_;
  int64_t window_bytes_ = 0;
  std::vector<std::pair<SlotRange, const char*>> uploads_;
  wire::Request put_;  // These two keep their buffers between pieces.
  wire::Reply reply_;
};

}  // namespace

std::unique_ptr<Transport> NewRemoteTransport(std::unique_ptr<Line> line, Device& device) {
  return std::make_unique<RemoteTransport>(std::move(line), device);
}

}  // namespace offloadd
