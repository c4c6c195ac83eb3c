#ifndef SERVER_RPC_ACCEPTOR_H_
#define SERVER_RPC_ACCEPTOR_H_

#include <poll.h>
#include <sys/socket.h>

#include <functional>
#include <thread>

#include "base/handles.h"

namespace offloadd {

// On each of the two Unix sockets. Twice the shards, so that each may have a reader.
inline constexpr size_t kMaxConnections = 2048;

// Hands a listening socket's connections to a function, on a thread of its own, until destroyed.
// At least once a second it passes an invalid one, for housekeeping.
class Acceptor {
 public:
  Acceptor(UniqueFd listener, std::function<void(UniqueFd)> take)
      : listener_(std::move(listener)),
        thread_([this, take = std::move(take)](const std::stop_token& stop) {
          while (!stop.stop_requested()) {
            pollfd listening = {listener_.get(), POLLIN, 0};
            poll(&listening, 1, 1000);
            UniqueFd fd(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
            if (!fd.valid() && (errno == EMFILE || errno == ENFILE)) poll(nullptr, 0, 100);
            try {
              take(std::move(fd));
            } catch (const std::bad_alloc&) {
              continue;  // That connection is closed.
            }
          }
        }) {}

  ~Acceptor() {
    thread_.request_stop();
    shutdown(listener_.get(), SHUT_RDWR);
  }

 private:
  UniqueFd listener_;
  std::jthread thread_;
};

}  // namespace offloadd

#endif  // SERVER_RPC_ACCEPTOR_H_
