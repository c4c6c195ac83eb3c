// What the daemons hold under a job's name, judged as a whole.
#ifndef CLIENT_JOB_LIVE_STATE_H_
#define CLIENT_JOB_LIVE_STATE_H_

#include <string>
#include <vector>

#include "proto/checks.h"

namespace offloadd {

// A plain value. All ranks work it out from the same replies, so they come to the same decision.
struct LiveState {
  // `replies` has each rank's reply to an Open that attaches, by model-parallel and then
  // data-parallel rank.
  static LiveState Of(const std::vector<std::vector<wire::Reply>>& replies);

  bool usable() const { return exists && flaw.empty(); }

  bool exists = false;   // Some daemon has state under the name.
  std::string flaw;      // Why that is not one whole step of a job on these ranks.
  bool lagging = false;  // Some shards voted on the last step, and did not hear the commit.
  // A trainer died in a load. If it had overwritten nothing the load is abandoned. Otherwise the
  // step before is gone, and the load must be made again from this folder.
  bool abandons_load = false;
  std::string unfinished_load;
  bool whole_for_other_ranks = false;  // The first rank's daemon has all of it.
  wire::ShardProgress newest;          // Of a shard that has the last step.
};

}  // namespace offloadd

#endif  // CLIENT_JOB_LIVE_STATE_H_
