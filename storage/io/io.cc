#include "storage/io/io.h"

#include <liburing.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <deque>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "base/fixed_threads.h"
#include "storage/io/files.h"

namespace offloadd {
namespace {

struct Request {
  Transfer transfer;
  Io::Done done;
};

int64_t TransferNow(const Transfer& t) {
  const int64_t count = t.write ? Files::Get().Write(t.fd, t.data, t.size, t.offset)
                                : Files::Get().Read(t.fd, t.data, t.size, t.offset);
  return count < 0 ? -errno : count;
}

// One thread submits as well as reaps, since the kernel cancels the requests of a thread that ends.
class RingIo final : public Io {
 public:
  ~RingIo() override {
    if (thread_.joinable()) {
      thread_.request_stop();
      eventfd_write(wake_.get(), 1);
      thread_.join();
    }
    if (has_ring_) io_uring_queue_exit(&ring_);
  }

  Status Open() {
    if (!Files::Get().AllowsRing()) return SystemError(EPERM, "io_uring");
    if (!wake_.valid()) return SystemError(errno, "io_uring");
    if (const int result = io_uring_queue_init(kEntries, &ring_, 0); result < 0) {
      return SystemError(-result, "io_uring");
    }
    has_ring_ = true;
    // This feature came with the plain read and write operations, in Linux 5.6.
    if ((ring_.features & IORING_FEAT_RW_CUR_POS) == 0) return SystemError(ENOSYS, "io_uring");
    thread_ = std::jthread([this](const std::stop_token& stop) { Serve(stop); });
    return {};
  }

 private:
  static constexpr int kEntries = 256;

  void Submit(const Transfer& transfer, Done done) override {
    const absl::MutexLock lock(&mutex_);
    queue_.push_back(std::make_unique<Request>(Request{transfer, std::move(done)}));
    eventfd_write(wake_.get(), 1);
  }

  void Fill() {
    const absl::MutexLock lock(&mutex_);
    for (; !queue_.empty() && in_flight_ < kEntries - 1; ++in_flight_, queue_.pop_front()) {
      const Transfer& t = queue_.front()->transfer;
      io_uring_sqe* entry = io_uring_get_sqe(&ring_);
      io_uring_prep_rw(t.write ? IORING_OP_WRITE : IORING_OP_READ, entry, t.fd, t.data, t.size,
                       t.offset);
      io_uring_sqe_set_data(entry, queue_.front().release());
    }
  }

  void Serve(const std::stop_token& stop) {
    for (bool listening = false; !stop.stop_requested();) {
      if (!std::exchange(listening, true)) {
        io_uring_sqe* entry = io_uring_get_sqe(&ring_);
        io_uring_prep_poll_add(entry, wake_.get(), POLLIN);
        io_uring_sqe_set_data(entry, nullptr);
      }
      Fill();
      if (io_uring_submit_and_wait(&ring_, 1) < 0) poll(nullptr, 0, 1);
      for (io_uring_cqe* entry = nullptr; io_uring_peek_cqe(&ring_, &entry) == 0;) {
        const std::unique_ptr<Request> request(static_cast<Request*>(io_uring_cqe_get_data(entry)));
        const int result = entry->res;
        io_uring_cqe_seen(&ring_, entry);
        if (request) {
          --in_flight_;
          // The kernel gives up so on a request for which it cannot start a thread.
          const bool undone = result == -ECANCELED || result == -EAGAIN;
          request->done(undone ? TransferNow(request->transfer) : result);
        } else {
          eventfd_t ignored = 0;
          eventfd_read(wake_.get(), &ignored);
          listening = false;
        }
      }
    }
  }

  const UniqueFd wake_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  io_uring ring_ = {};
  bool has_ring_ = false;
  int in_flight_ = 0;  // Only the thread uses it.
  absl::Mutex mutex_;
  std::deque<std::unique_ptr<Request>> queue_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

class ThreadIo final : public Io {
 private:
  void Submit(const Transfer& transfer, Done done) override {
    threads_.Post([transfer, done = std::move(done)] { done(TransferNow(transfer)); });
  }

  FixedThreads threads_{16};
};

}  // namespace

void Io::Start(Transfer transfer, Done done) {
  Submit(transfer, [this, transfer, done = std::move(done)](int64_t result) mutable {
    if (result == transfer.size) return done(0);
    if (result == 0) return done(ENODATA);
    if (result < 0 && result != -EINTR) return done(-result);
    const int64_t moved = std::max<int64_t>(result, 0);
    transfer.data += moved;
    transfer.offset += moved;
    transfer.size -= moved;
    Start(transfer, std::move(done));
  });
}

StatusOr<std::unique_ptr<Io>> NewRingIo() {
  auto io = std::make_unique<RingIo>();
  RETURN_IF_ERROR(io->Open());
  return io;
}

std::unique_ptr<Io> NewThreadIo() { return std::make_unique<ThreadIo>(); }

}  // namespace offloadd
