#ifndef PROTO_LOG_H_
#define PROTO_LOG_H_

#include <cstdio>

#include "absl/strings/str_cat.h"

namespace offloadd {

// One line on standard error. Pass users' text through Printable or Quoted.
template <typename... Parts>
void Log(const Parts&... parts) {
  (void)fputs(absl::StrCat("offloadd: ", parts..., "\n").c_str(), stderr);
}

}  // namespace offloadd

#endif  // PROTO_LOG_H_
