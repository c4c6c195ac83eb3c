// Helpers for absl::Status.
#ifndef BASE_STATUS_H_
#define BASE_STATUS_H_

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define RETURN_IF_ERROR(expression)                                               \
  do {                                                                            \
    if (absl::Status returned_ = (expression); !returned_.ok()) return returned_; \
  } while (false)

#define OFFLOADD_JOIN_INNER(a, b) a##b
#define OFFLOADD_JOIN(a, b) OFFLOADD_JOIN_INNER(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define ASSIGN_OR_RETURN(target, expression)                                                    \
  auto OFFLOADD_JOIN(result_, __LINE__) = (expression);                                         \
  if (!OFFLOADD_JOIN(result_, __LINE__).ok()) return OFFLOADD_JOIN(result_, __LINE__).status(); \
  target = *std::move(OFFLOADD_JOIN(result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

namespace offloadd {

using absl::Status;
using absl::StatusOr;

template <typename... Parts>
Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

template <typename... Parts>
Status Error(absl::StatusCode code, const Parts&... parts) {
  return {code, absl::StrCat(parts...)};
}

// A file could not be read or written, or is damaged.
inline constexpr absl::StatusCode kFileError = absl::StatusCode::kNotFound;

// A refusal has changed nothing, so the caller can go on after it.
inline bool IsRefusal(const Status& status) {
  return absl::IsInvalidArgument(status) || absl::IsResourceExhausted(status) ||
         status.code() == kFileError;
}

// For a failure in work that is already half done.
inline Status Fatal(const Status& status) {
  return IsRefusal(status) ? absl::InternalError(status.message()) : status;
}

// The failure of a system call. Running out of anything is kResourceExhausted.
template <typename... Parts>
Status SystemError(int number, const Parts&... parts) {
  const bool exhausted = number == ENOMEM || number == ENOSPC || number == EMFILE ||
                         number == ENFILE || number == EDQUOT;
  return Error(exhausted ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kUnavailable,
               parts..., ": ", std::generic_category().message(number));
}

}  // namespace offloadd

#endif  // BASE_STATUS_H_
