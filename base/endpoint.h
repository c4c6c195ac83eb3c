#ifndef BASE_ENDPOINT_H_
#define BASE_ENDPOINT_H_

#include <arpa/inet.h>

#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"

namespace offloadd {

struct Endpoint {
  // Takes HOST:PORT, with an IPv6 address in brackets.
  static StatusOr<Endpoint> Parse(const std::string& text) {
    const size_t colon = text.rfind(':');
    Endpoint endpoint = {text.substr(0, colon)};
    const bool bracketed = endpoint.host.starts_with('[') && endpoint.host.ends_with(']');
    if (colon == std::string::npos || colon == 0 ||
        endpoint.host.find_first_of(bracketed ? "/ " : ":/ ") != std::string::npos ||
        !absl::SimpleAtoi(text.substr(colon + 1), &endpoint.port) || endpoint.port < 0 ||
        endpoint.port > 65535) {
      return Invalid(Quoted(text), " is not HOST:PORT");
    }
    return endpoint;
  }

  bool loopback() const {
    in_addr address = {};
    return host == "localhost" || host == "[::1]" ||
           (inet_pton(AF_INET, host.c_str(), &address) == 1 && ntohl(address.s_addr) >> 24 == 127);
  }

  std::string host;
  int port = 0;
};

// gRPC reads its targets as URIs.
inline std::string UnixTarget(const std::string& path) {
  return "unix:" +
         absl::StrReplaceAll(path, {{"%", "%25"}, {"?", "%3F"}, {"#", "%23"}, {"//", "/"}});
}

}  // namespace offloadd

#endif  // BASE_ENDPOINT_H_
