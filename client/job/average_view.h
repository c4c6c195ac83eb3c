// Showing the moving average in the place of the weights.
#ifndef CLIENT_JOB_AVERAGE_VIEW_H_
#define CLIENT_JOB_AVERAGE_VIEW_H_

#include "client/job/loader.h"

namespace offloadd {

// offload.h states the contract, at offload_show_average.
//
// It borrows what it is made from. One thread at a time. A refusal changes nothing, and any other
// failure ends the job.
class AverageView {
 public:
  AverageView(RankExchange& exchange, const JobOptions& options, const Plan& plan,
              Pipeline& pipeline, EditTracker& edits, Loader& loader)
      : exchange_(exchange),
        options_(options),
        plan_(plan),
        pipeline_(pipeline),
        edits_(edits),
        loader_(loader) {}

  Status Show(bool average, Stream stream);

  // For all that could turn the average into the master, or would need the master's weights.
  Status CheckNotShown() const;

 private:
  Status Check(bool average) const;

  RankExchange& exchange_;
  const JobOptions& options_;
  const Plan& plan_;
  Pipeline& pipeline_;
  EditTracker& edits_;
  Loader& loader_;
  bool is_shown_ = false;
};

}  // namespace offloadd

#endif  // CLIENT_JOB_AVERAGE_VIEW_H_
