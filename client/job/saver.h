// Starting a save on all ranks, and waiting for it.
#ifndef CLIENT_JOB_SAVER_H_
#define CLIENT_JOB_SAVER_H_

#include <memory>
#include <optional>
#include <string>

#include "client/job/background_save.h"
#include "client/job/shard_connector.h"
#include "client/job/stepper.h"

namespace offloadd {

// The caller's name for a checkpoint's folder as an absolute path, since a save goes on while the
// trainer may change its working folder.
StatusOr<std::string> AbsoluteFolder(const char* folder);

// A job has at most one save going on. This class shares it with the caller, who may wait for it
// even after the job has gone.
//
// It borrows what it is made from. One thread at a time. A refusal, which a failed save is too,
// leaves the job and any earlier checkpoint as they were. Any other failure ends the job.
class Saver {
 public:
  Saver(JobContext& context, RankExchange& exchange, Pipeline& pipeline,
        const ShardConnector& connector, const Stepper& stepper)
      : context_(context),
        exchange_(exchange),
        pipeline_(pipeline),
        connector_(connector),
        stepper_(stepper) {}

  // Without `settings` it keeps those of the last step. Collective.
  StatusOr<std::shared_ptr<BackgroundSave>> Start(const char* folder,
                                                  const std::optional<GivenStep>& settings);

  // Follows a Start that succeeded, and returns only when that save is over on all ranks.
  Status Finish();

  // Comes before a save or a load: waits for the weights and for an earlier save, and announces the
  // call. Collective.
  Status BeginCheckpointCall(RankExchange::Intent intent);

  // Waits for this rank's part of the last save, whose result is the caller's to take. With
  // `cancel`, that save stops waiting for other ranks.
  void AwaitLast(bool cancel);

 private:
  // Has the first rank make the save's data folder. Returns its name.
  StatusOr<std::string> AgreeOnDataFolder(CheckpointWriter& writer);

  JobContext& context_;
  RankExchange& exchange_;
  Pipeline& pipeline_;
  const ShardConnector& connector_;
  const Stepper& stepper_;

  std::shared_ptr<BackgroundSave> last_;
};

}  // namespace offloadd

#endif  // CLIENT_JOB_SAVER_H_
