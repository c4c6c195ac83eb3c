// The gRPC transport beside a plain TCP stream, on loopback. Both move a shard between a ring of
// bucket-sized windows and one large buffer.
#include <netinet/in.h>

#include <thread>

#include "tests/bench/bare_shard.h"
#include "tests/test_daemon.h"

namespace offloadd {
namespace {

class PlainTcp {
 public:
  Status Connect() {
    sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    socklen_t size = sizeof address;
    const UniqueFd listener(socket(AF_INET, SOCK_STREAM, 0));
    if (bind(listener.get(), generic, size) != 0 || listen(listener.get(), 1) != 0 ||
        getsockname(listener.get(), generic, &size) != 0 ||
        connect(sender_.get(), generic, size) != 0) {
      return SystemError(errno, "cannot connect on loopback");
    }
    receiver_ = UniqueFd(accept(listener.get(), nullptr, nullptr));
    return {};
  }

  // The two functions give the ends of each bucket.
  using Place = std::function<char*(const Bucket&, int buffer)>;
  double Time(const Plan& plan, const Place& from, const Place& to) const {
    const auto each = [&](const Place& place, auto move) {
      int count = 0;
      for (const Bucket& bucket : plan.buckets()) {
        if (move(place(bucket, count++ % kBuffers), bucket.slice.bytes) != bucket.slice.bytes)
          abort();
      }
    };
    const Clock::time_point start = Clock::now();
    const std::jthread sending([&] {
      each(from, [&](char* data, int64_t n) { return send(sender_.get(), data, n, 0); });
    });
    each(to, [&](char* data, int64_t n) { return recv(receiver_.get(), data, n, MSG_WAITALL); });
    return SecondsSince(start);
  }

 private:
  UniqueFd sender_{socket(AF_INET, SOCK_STREAM, 0)};
  UniqueFd receiver_;
};

// As in the pipeline, each bucket also takes one round trip.
StatusOr<double> TimeGrpc(BareShard& shard, bool up) {
  wire::Request request;
  wire::Reply reply;
  request.mutable_count();
  int count = 0;
  const Clock::time_point start = Clock::now();
  for (const Bucket& bucket : shard.plan().buckets()) {
    char* window = shard.transport().Window(bucket.slice, count++ % kBuffers);
    RETURN_IF_ERROR(up ? shard.transport().Upload(bucket.slice, window)
                       : shard.transport().Download(bucket.slice, window));
    RETURN_IF_ERROR(shard.transport().Call(request, reply));
  }
  return SecondsSince(start);
}

// A daemon in a process of its own, so that the two ends share neither gRPC's threads nor a heap.
class ForkedDaemon {
 public:
  ForkedDaemon() {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) != 0) abort();
    const bool child = fork() == 0;
    link_ = UniqueFd(ends[child ? 1 : 0]);
    close(ends[child ? 0 : 1]);
    if (child) {
      Serve();
      _exit(0);
    }
    recv(link_.get(), address_, sizeof address_ - 1, 0);
  }
  const char* address() const { return address_; }

 private:
  void Serve() {
    const TestDaemon daemon;
    send(link_.get(), daemon.address(true), strlen(daemon.address(true)), 0);
    recv(link_.get(), address_, 1, 0);  // Until the parent is done.
  }
  UniqueFd link_;
  char address_[64] = {};
};

Status MeasureTransport(Bench& bench) {
  const ForkedDaemon daemon;
  BareShard shard;
  PlainTcp tcp;
  RETURN_IF_ERROR(shard.Open(daemon.address(), bench.sizes()));
  RETURN_IF_ERROR(tcp.Connect());
  const SlotRange last = shard.plan().buckets().back().slice;
  std::vector<BFloat16> whole = RandomValues((last.offset + last.bytes) / 2);
  const PlainTcp::Place slots = [&](const Bucket& b, int) {
    return reinterpret_cast<char*>(whole.data()) + b.slice.offset;
  };
  const PlainTcp::Place ring = [&](const Bucket& b, int buffer) {
    return shard.transport().Window(b.slice, buffer);
  };
  const double gigabytes = 2e-9 * static_cast<double>(bench.parameters());
  while (bench.NextRound(15)) {
    for (const bool up : {false, true}) {
      const double theirs =
          up ? tcp.Time(shard.plan(), ring, slots) : tcp.Time(shard.plan(), slots, ring);
      ASSIGN_OR_RETURN(const double ours, TimeGrpc(shard, up));
      const std::string what = up ? "gradients: " : "weights: ";
      bench.Record(what + "GB/s of TCP", gigabytes / theirs);
      bench.Record(what + "GB/s of gRPC", gigabytes / ours);
      bench.Record(what + "share", theirs / ours);
    }
  }
  return {};
}

}  // namespace
}  // namespace offloadd

int main(int argc, char** argv) {
  return offloadd::RunBench(argc, argv, offloadd::MeasureTransport);
}
