#include "server/rpc/tcp_listeners.h"

#include <netdb.h>
#include <netinet/tcp.h>

#include "proto/limits.h"

namespace offloadd {
namespace {

// sin_port and sin6_port are in the same place.
in_port_t& PortIn(sockaddr* address) { return reinterpret_cast<sockaddr_in*>(address)->sin_port; }

// Connections inherit the options. An address that cannot be bound is left out.
void AddListener(addrinfo& address, TcpListeners& listeners) {
  UniqueFd fd(socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const auto set = [&](int level, int option, int value) {
    setsockopt(fd.get(), level, option, &value, sizeof value);
  };
  set(SOL_SOCKET, SO_REUSEADDR, 1);
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, kKeepaliveMs);
  if (address.ai_family == AF_INET6) set(IPPROTO_IPV6, IPV6_V6ONLY, 0);
  PortIn(address.ai_addr) = htons(listeners.port);
  if (bind(fd.get(), address.ai_addr, address.ai_addrlen) != 0 ||
      listen(fd.get(), SOMAXCONN) != 0 ||
      getsockname(fd.get(), address.ai_addr, &address.ai_addrlen) != 0) {
    return;
  }
  listeners.port = ntohs(PortIn(address.ai_addr));
  listeners.sockets.push_back(std::move(fd));
}

void AddListeners(const std::string& host, TcpListeners& listeners) {
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, &hints, &found) != 0) return;
  for (addrinfo* each = found; each != nullptr; each = each->ai_next) AddListener(*each, listeners);
  freeaddrinfo(found);
}

}  // namespace

StatusOr<TcpListeners> TcpListeners::Open(const Endpoint& endpoint) {
  TcpListeners listeners = {.port = endpoint.port};
  const std::string& host = endpoint.host;
  if (host == "0.0.0.0" || host == "[::]") {
    AddListeners("::", listeners);
    if (listeners.sockets.empty()) AddListeners("0.0.0.0", listeners);
  } else {
    AddListeners(host.starts_with('[') ? host.substr(1, host.size() - 2) : host, listeners);
  }
  if (!listeners.sockets.empty()) return listeners;
  return Error(absl::StatusCode::kUnavailable, "cannot listen on ",
               Quoted(absl::StrCat(host, ":", endpoint.port)),
               ": the port is in use, or the address is not this machine's");
}

}  // namespace offloadd
