// What a step will probably be, which the daemon needs for the early update.
#ifndef CLIENT_JOB_STEP_GUESS_H_
#define CLIENT_JOB_STEP_GUESS_H_

#include <cstdint>
#include <deque>
#include <optional>
#include <string>

#include "client/job/options.h"
#include "client/pipeline/gradient_sender.h"

namespace offloadd {

// What multiplies the sum in the slots: it takes the mean, unscales it, and clips it as
// torch.nn.utils.clip_grad_norm_ does.
double UnscaleOf(const wire::Prepare& settings, const Plan& plan);
double ScaleOf(const wire::Prepare& settings, const Plan& plan, double norm);

// Guesses from the last steps that the next has as many passes, and a similar norm. A wrong guess
// changes no result, so each rank guesses by itself.
//
// It borrows what it is made from. One thread at a time. A refusal changes nothing, and any other
// failure ends the job.
class StepGuess {
 public:
  // The norm may be this many times larger or smaller than the guess.
  static constexpr double kWindow = 1.5;

  StepGuess(JobContext& context, const JobOptions& options, const Plan& plan,
            GradientSender& sender)
      : context_(context), options_(options), plan_(plan), sender_(sender) {}

  // Where the early update is required, has its memory admitted for the plan as it is now.
  Status RequireMemory();

  // Tells the daemon of a step with these settings, unless it knows. No weights may be on their
  // way.
  Status Announce(const wire::Prepare& settings);
  bool has_announced() const { return announced_.has_value(); }

  // Call it before the sender forgets the step.
  void StepCommitted(double norm);

 private:
  bool IsWanted() const;

  JobContext& context_;
  const JobOptions& options_;
  const Plan& plan_;
  GradientSender& sender_;

  std::deque<double> norms_;  // Of the last few steps that were not skipped.
  int64_t passes_ = 0;
  std::optional<std::string> announced_;  // In this step.
};

}  // namespace offloadd

#endif  // CLIENT_JOB_STEP_GUESS_H_
