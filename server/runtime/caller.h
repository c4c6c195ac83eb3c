#ifndef SERVER_RUNTIME_CALLER_H_
#define SERVER_RUNTIME_CALLER_H_

#include <unistd.h>

#include <string>

#include "base/text.h"

namespace offloadd {

// Who is at the other end of a connection, and what they may do.
struct Caller {
  // The owner of jobs that come over TCP, where there are no user ids.
  static constexpr int64_t kRemote = -1;

  enum class Role {
    kUser,       // All rights on their own jobs, and none on others'.
    kOperator,   // Root, the daemon's user, or the token's holder: may also read and drop any job.
    kAnonymous,  // TCP with no token set: a user who may also inspect any job.
    kViewer,     // The read-only token's holder: inspects any job, and nothing else.
  };

  static Caller Local(uid_t uid, pid_t pid) {
    return {uid, uid == 0 || uid == geteuid() ? Role::kOperator : Role::kUser, pid,
            absl::StrCat("pid ", pid)};
  }

  static Caller Viewer() { return {.role = Role::kViewer}; }

  bool MayTrain() const { return role != Role::kViewer; }
  bool MayInspect(int64_t owner) const { return owner == user || role != Role::kUser; }
  bool MayReadValues(int64_t owner) const { return role == Role::kViewer || MayManage(owner); }
  bool MayManage(int64_t owner) const {
    return role == Role::kOperator || (owner == user && MayTrain());
  }

  int64_t user = kRemote;
  Role role = Role::kUser;
  pid_t pid = 0;      // If it is known.
  std::string label;  // For logs and listings.
  bool takes_descriptors = false;
  Status shortage;  // If set, the connection may serve jobs that exist, and make no new one.
};

}  // namespace offloadd

#endif  // SERVER_RUNTIME_CALLER_H_
