// One frame of offloadctl top.
#ifndef CLIENT_CTL_TOP_FRAME_H_
#define CLIENT_CTL_TOP_FRAME_H_

#include "client/ctl/daemon_group.h"

namespace offloadd {

struct Frame {
  std::vector<std::string> addresses;
  std::vector<StatusOr<v1::GetStatusResponse>> statuses;
  std::string word;  // That the jobs were chosen by.
  v1::ListJobsResponse jobs;
};

// Leaves out the least useful columns first. No line is wider than `width`.
std::vector<std::string> Draw(const Frame& frame, int width);

}  // namespace offloadd

#endif  // CLIENT_CTL_TOP_FRAME_H_
