// Opening a job that may have run before: from its live state, from a checkpoint, or afresh.
#ifndef CLIENT_JOB_RESUMER_H_
#define CLIENT_JOB_RESUMER_H_

#include <string>
#include <vector>

#include "client/job/live_state.h"
#include "client/job/loader.h"

namespace offloadd {

// Takes the newest state that is one whole step on all ranks, and says in the log which that was.
// Live state is given up only for a checkpoint that is known to load.
//
// It borrows what it is made from. One thread at a time. Resume fails on all ranks or on none, and
// after a failure the job can only be closed.
class Resumer {
 public:
  Resumer(JobContext& context, RankExchange& exchange, const JobOptions& options,
          ShardConnector& connector, TensorTable& tensors, EditTracker& edits, Stepper& stepper,
          Loader& loader)
      : context_(context),
        exchange_(exchange),
        options_(options),
        connector_(connector),
        tensors_(tensors),
        edits_(edits),
        stepper_(stepper),
        loader_(loader) {}

  // Takes the place of ShardConnector::Create. Collective.
  Status Resume(GivenTensors tensors);

  // Whether the shard has state from an earlier trainer. It holds after a failure too.
  bool attached() const { return attached_; }

  // Whether that trainer had detached, and had not been killed.
  bool left_cleanly() const { return left_cleanly_; }

 private:
  using Tensors = std::vector<TensorSpec>;

  Status CheckAgainstRunning(const Tensors& tensors) const;
  StatusOr<LiveState> FindLiveState();
  StatusOr<peer::FoundCheckpoint> FindCheckpoint();

  // Brings the shards to one whole step. Where that turns out to be impossible it sets the flaw of
  // `live`, and the result means nothing.
  StatusOr<wire::ShardProgress> TakeOver(LiveState& live, const Tensors& tensors);
  Status FinishVotedStep(const LiveState& live);

  Status ContinueLive(Tensors tensors, wire::ShardProgress shard);
  Status FinishLoad(const std::string& folder);
  Status StartOver(Tensors tensors, const LiveState& live, const peer::FoundCheckpoint& checkpoint);
  Status LoadIfNewer(const LiveState& live, const peer::FoundCheckpoint& checkpoint);
  void Report(const std::string& line) const;

  JobContext& context_;
  RankExchange& exchange_;
  const JobOptions& options_;
  ShardConnector& connector_;
  TensorTable& tensors_;
  EditTracker& edits_;
  Stepper& stepper_;
  Loader& loader_;

  bool attached_ = false;
  bool left_cleanly_ = false;
};

}  // namespace offloadd

#endif  // CLIENT_JOB_RESUMER_H_
