#include "client/job/job.h"

#include <utility>

#include "base/log.h"

namespace offloadd {

Job::Job(std::unique_ptr<JobContext> context, JobOptions options)
    : options_(std::move(options)),
      context_(std::move(context)),
      exchange_(*context_),
      distribution_(options_.presharded ? NewPresharded(*context_, exchange_)
                                        : NewReplicated(*context_)),
      plan_(distribution_->bucket_group().rank(), distribution_->bucket_group().size(),
            options_.bucket_elements),
      scanner_(*context_, plan_, options_.watch_weights),
      pipeline_(NewPipeline(
          {*context_, exchange_, *distribution_, plan_, scanner_, options_.accumulate})),
      edits_(*context_, plan_, scanner_, pipeline_->receiver()),
      guess_(*context_, options_, plan_, pipeline_->sender()),
      tensors_(*context_, exchange_, options_, *distribution_, plan_, *pipeline_, edits_, guess_),
      state_(*context_, exchange_, *distribution_, *pipeline_, tensors_, edits_),
      stepper_(*context_, exchange_, options_, *distribution_, *pipeline_, tensors_, edits_,
               guess_),
      connector_(*context_, exchange_, options_, tensors_),
      saver_(*context_, exchange_, *pipeline_, connector_, stepper_),
      loader_(*context_, exchange_, options_, plan_, *pipeline_, edits_, stepper_, saver_),
      memory_(*context_, exchange_, plan_, *pipeline_, edits_, loader_),
      average_(exchange_, options_, plan_, *pipeline_, edits_, loader_),
      resumer_(*context_, exchange_, options_, connector_, tensors_, edits_, stepper_, loader_) {}

Status Job::Open(GivenTensors tensors) {
  RETURN_IF_ERROR(context_->Start());
  RETURN_IF_ERROR(exchange_.Start());
  RETURN_IF_ERROR(pipeline_->receiver().Open());
  RETURN_IF_ERROR(connector_.CompareOptions());
  const bool resumes = options_.attach || !options_.resume_folder.empty();
  return resumes ? resumer_.Resume(std::move(tensors))
                 : connector_.Create(std::move(tensors), wire::MODE_CREATE);
}

void Job::Close(std::unique_ptr<Job> job, Ending ending) {
  job->saver_.AwaitLast(/*cancel=*/ending == Ending::kBroken);
  if (ending != Ending::kBroken) job->connector_.Leave(/*keep=*/ending == Ending::kKeep);
  if (!job->context_->Shutdown()) {
    Log("warning: work is stuck on the device, so the job's buffers stay allocated");
    [[maybe_unused]] const Job* leaked = job.release();
  }
}

}  // namespace offloadd
