// Messages and descriptors on a Unix stream socket.
#ifndef BASE_SOCKET_H_
#define BASE_SOCKET_H_

#include <sys/socket.h>
#include <sys/un.h>

#include <functional>
#include <string>

#include "base/adaptive_wait.h"
#include "base/clock.h"
#include "base/handles.h"
#include "google/protobuf/message_lite.h"

namespace offloadd {

inline constexpr size_t kMaxSocketPathBytes = sizeof(sockaddr_un::sun_path) - 1;
inline constexpr int64_t kMaxMessageBytes = 128 << 20;

// Replaces whatever socket is at `path`. `mode` says who may connect.
StatusOr<UniqueFd> ListenOn(const std::string& path, mode_t mode);

// The pid is zero for a peer in another pid namespace.
ucred PeerOf(int socket);

// A descriptor that is readable once the process has ended. Invalid if it cannot be had.
UniqueFd WatchProcess(pid_t pid);

// `path` may start with a zero byte, for the abstract namespace. `fd` may be -1.
Status SendDatagram(int socket, const std::string& path, std::string message, int fd);

// One thread at a time, but for Shutdown. After any error the connection is unusable: kUnavailable
// means that the peer has gone, kDeadlineExceeded that it was silent for `timeout`.
class MessageSocket {
 public:
  explicit MessageSocket(UniqueFd fd) : fd_(std::move(fd)) {}
  static StatusOr<MessageSocket> Connect(const std::string& path);

  ucred peer() const { return PeerOf(fd_.get()); }

  // Makes waits end when the peer process does, even if a child that it forked keeps the socket.
  void WatchPeerProcess() { peer_process_ = WatchProcess(peer().pid); }

  // Makes waits ask `cancelled` every `tick`, and end with kCancelled once it holds.
  void CancelWhen(std::function<bool()> cancelled, Seconds tick) {
    cancelled_ = std::move(cancelled);
    tick_ = tick;
  }

  Status Send(const google::protobuf::MessageLite& message, Seconds timeout, int fd = -1);
  Status Receive(google::protobuf::MessageLite& message, Seconds timeout, UniqueFd* fd = nullptr);

  // Receive in two parts, for a reader that does not trust the size. The bytes last until the next
  // call, and Trim gives back the memory of large ones. Skip drops them as they come.
  StatusOr<int64_t> ReceiveSize(Seconds timeout, UniqueFd* fd = nullptr);
  StatusOr<std::string_view> ReceiveBody(int64_t size, Seconds timeout);
  Status Skip(int64_t size, Seconds timeout);
  void Trim();

  // Waits, with no deadline, until a message starts or the peer goes.
  Status AwaitMessage();

  // Ends the connection, and any wait on it.
  void Shutdown() { shutdown(fd_.get(), SHUT_RDWR); }

 private:
  Status Poll(int16_t events, Seconds timeout);
  Status ReceiveBytes(char* to, size_t size, Seconds timeout, UniqueFd* fd);

  UniqueFd fd_;
  UniqueFd peer_process_;
  std::string buffer_;
  AdaptiveWait wait_;
  std::function<bool()> cancelled_;
  Seconds tick_ = Seconds::max();
};

}  // namespace offloadd

#endif  // BASE_SOCKET_H_
