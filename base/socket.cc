#include "base/socket.h"

#include <google/protobuf/message_lite.h>
#include <poll.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include <algorithm>
#include <climits>

#include "base/text.h"

namespace offloadd {
namespace {

// A buffer larger than this is given back after use.
constexpr size_t kKeptBytes = 7 << 19;  // More than the messages of a busy session take.

int Milliseconds(Seconds timeout) {
  return static_cast<int>(std::clamp<double>(timeout.count() * 1000, 1, INT_MAX));
}

StatusOr<sockaddr_un> AddressOf(const std::string& path) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (path.size() > kMaxSocketPathBytes) {
    return Invalid("the socket path ", Quoted(path), " is longer than ", kMaxSocketPathBytes,
                   " bytes");
  }
  path.copy(address.sun_path, path.size());
  return address;
}

UniqueFd NewSocket() {
  return UniqueFd(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

// A message header with room for one descriptor.
struct Envelope {
  Envelope(char* data, size_t size) : bytes{data, size} {}
  void MakeRoom() {
    header.msg_control = control;
    header.msg_controllen = CMSG_LEN(sizeof(int));
  }
  void Attach(int fd) {
    MakeRoom();
    cmsghdr* rights = CMSG_FIRSTHDR(&header);
    *rights = {CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), &fd, sizeof fd);
  }
  iovec bytes;
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr header = {.msg_iov = &bytes, .msg_iovlen = 1};
};

}  // namespace

StatusOr<UniqueFd> ListenOn(const std::string& path, mode_t mode) {
  ASSIGN_OR_RETURN(const sockaddr_un address, AddressOf(path));
  struct stat existing = {};
  if (lstat(path.c_str(), &existing) == 0 && S_ISSOCK(existing.st_mode)) unlink(path.c_str());
  UniqueFd fd = NewSocket();
  if (!fd.valid() || fchmod(fd.get(), 0600) != 0 ||
      bind(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      chmod(path.c_str(), mode) != 0 || listen(fd.get(), SOMAXCONN) != 0) {
    return SystemError(errno, "cannot listen on ", Quoted(path));
  }
  return fd;
}

StatusOr<MessageSocket> MessageSocket::Connect(const std::string& path) {
  ASSIGN_OR_RETURN(const sockaddr_un address, AddressOf(path));
  UniqueFd fd = NewSocket();
  if (!fd.valid() ||
      connect(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    return SystemError(errno, "cannot connect to ", Quoted(path));
  }
  return MessageSocket(std::move(fd));
}

ucred PeerOf(int socket) {
  ucred credentials = {.pid = 0, .uid = ~uid_t{0}, .gid = ~gid_t{0}};
  socklen_t size = sizeof credentials;
  getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &size);
  return credentials;
}

UniqueFd WatchProcess(pid_t pid) {
  return UniqueFd(static_cast<int>(syscall(SYS_pidfd_open, pid, 0)));
}

Status SendDatagram(int socket, const std::string& path, std::string message, int fd) {
  ASSIGN_OR_RETURN(sockaddr_un address, AddressOf(path));
  Envelope envelope(message.data(), message.size());
  envelope.header.msg_name = &address;
  envelope.header.msg_namelen = offsetof(sockaddr_un, sun_path) + path.size();
  if (fd >= 0) envelope.Attach(fd);
  while (sendmsg(socket, &envelope.header, MSG_NOSIGNAL) < 0) {
    if (errno != EINTR) return SystemError(errno, "cannot send to ", Quoted(path));
  }
  return {};
}

Status MessageSocket::Poll(int16_t events, Seconds timeout) {
  pollfd fds[] = {{fd_.get(), events, 0}, {peer_process_.get(), POLLIN, 0}};
  const Clock::time_point start = Clock::now();
  const auto block = [&] {
    return poll(fds, 2, Milliseconds(std::min<Seconds>(tick_, timeout - (Clock::now() - start))));
  };
  for (int ready = wait_.Wait([&] { return poll(fds, 2, 0) != 0; }, block); ready <= 0;
       ready = block()) {
    if (ready < 0 && errno != EINTR) return SystemError(errno, "poll");
    if (cancelled_ && cancelled_()) return absl::CancelledError("the wait was cancelled");
    if (Clock::now() - start >= timeout) {
      return Error(absl::StatusCode::kDeadlineExceeded, "no answer for ", timeout.count(), " s");
    }
  }
  return fds[1].revents == 0 ? Status() : absl::UnavailableError("the process has ended");
}

Status MessageSocket::AwaitMessage() { return Poll(POLLIN, Seconds::max()); }

Status MessageSocket::Send(const google::protobuf::MessageLite& message, Seconds timeout, int fd) {
  const auto size = static_cast<uint32_t>(message.ByteSizeLong());
  if (size > kMaxMessageBytes) return Invalid("a message of ", size, " bytes is over the limit");
  buffer_.resize(sizeof size + size);
  memcpy(buffer_.data(), &size, sizeof size);
  message.SerializeWithCachedSizesToArray(reinterpret_cast<uint8_t*>(&buffer_[sizeof size]));
  for (size_t sent = 0; sent < buffer_.size();) {
    Envelope envelope(&buffer_[sent], buffer_.size() - sent);
    if (sent == 0 && fd >= 0) envelope.Attach(fd);
    const ssize_t count = sendmsg(fd_.get(), &envelope.header, MSG_NOSIGNAL);
    if (count >= 0) {
      sent += count;
    } else if (errno == EAGAIN || errno == EINTR) {
      RETURN_IF_ERROR(Poll(POLLOUT, timeout));
    } else {
      return SystemError(errno, "send");
    }
  }
  Trim();
  return {};
}

Status MessageSocket::ReceiveBytes(char* to, size_t size, Seconds timeout, UniqueFd* fd) {
  for (size_t received = 0; received < size;) {
    Envelope envelope(to + received, size - received);
    if (fd != nullptr) envelope.MakeRoom();
    const ssize_t count = recvmsg(fd_.get(), &envelope.header, MSG_CMSG_CLOEXEC);
    if (count == 0) return absl::UnavailableError("the connection was closed");
    if (count < 0) {
      if (errno != EAGAIN && errno != EINTR) return SystemError(errno, "receive");
      RETURN_IF_ERROR(Poll(POLLIN, timeout));
      continue;
    }
    received += count;
    const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
    if (fd != nullptr && rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
      int number = -1;
      memcpy(&number, CMSG_DATA(rights), sizeof number);
      *fd = UniqueFd(number);
    }
  }
  return {};
}

StatusOr<int64_t> MessageSocket::ReceiveSize(Seconds timeout, UniqueFd* fd) {
  uint32_t size = 0;
  RETURN_IF_ERROR(ReceiveBytes(reinterpret_cast<char*>(&size), sizeof size, timeout, fd));
  if (size > kMaxMessageBytes) {
    return Invalid("a message of ", size, " bytes is over the limit of ", kMaxMessageBytes);
  }
  return size;
}

StatusOr<std::string_view> MessageSocket::ReceiveBody(int64_t size, Seconds timeout) {
  if (std::ssize(buffer_) < size) buffer_.resize(size);
  RETURN_IF_ERROR(ReceiveBytes(buffer_.data(), size, timeout, nullptr));
  return std::string_view(buffer_.data(), size);
}

Status MessageSocket::Skip(int64_t size, Seconds timeout) {
  constexpr int64_t kStride = 1 << 16;
  for (; size > 0; size -= kStride) {
    RETURN_IF_ERROR(ReceiveBody(std::min(size, kStride), timeout).status());
  }
  return {};
}

void MessageSocket::Trim() {
  if (buffer_.capacity() > kKeptBytes) std::string().swap(buffer_);
}

Status MessageSocket::Receive(google::protobuf::MessageLite& message, Seconds timeout,
                              UniqueFd* fd) {
  ASSIGN_OR_RETURN(const int64_t size, ReceiveSize(timeout, fd));
  ASSIGN_OR_RETURN(const std::string_view bytes, ReceiveBody(size, timeout));
  const bool parsed = message.ParseFromArray(bytes.data(), static_cast<int>(size));
  Trim();
  return parsed ? Status() : Invalid("a message could not be parsed");
}

}  // namespace offloadd
