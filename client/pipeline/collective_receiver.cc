#include "client/pipeline/arrival_check.h"
#include "client/pipeline/weight_receiver.h"

namespace offloadd {
namespace {

class CollectiveReceiver final : public WeightReceiver {
 public:
  explicit CollectiveReceiver(const Setup& setup)
      : WeightReceiver(setup), arrival_(setup.context) {}

  Status Open() override { return arrival_.Start(); }

 private:
  void PostFirstTasks() override {
    finished_ = 0;
    for (size_t position = 0; position < kBuffers; ++position) PostFetch(position);
  }

  Status FinishThrough(size_t position) override {
    for (; finished_ <= position; ++finished_) {
      RETURN_IF_ERROR(context_.MayBlock());
      RETURN_IF_ERROR(context_.AwaitTask(tasks_[finished_]));
      RETURN_IF_ERROR(Fatal(GatherAndUnpack(finished_)));
      PostFetch(finished_ + kBuffers);
    }
    return {};
  }

  Status VerifyArrival() override { return arrival_.Verify(); }

  void PostFetch(size_t position) {
    if (position >= queue().size()) return;
    tasks_[position] = context_.worker().Post([this, position] { return Fetch(position); });
  }

  Status GatherAndUnpack(size_t position) {
    const Bucket& bucket = plan_.buckets()[queue()[position]];
    const auto span = context_.TrainerSpan("gather and unpack", queue()[position]);
    RETURN_IF_ERROR(WaitForFetch(position));
    RETURN_IF_ERROR(context_.data().AllGather(staging_.StartOf(bucket, BufferAt(position)),
                                              bucket.slice.bytes, context_.work_stream()));
    // A collective on the host is over when it returns, and has said whether it failed.
    if (!context_.device().IsHost() || position + 1 == queue().size()) {
      RETURN_IF_ERROR(arrival_.Queue());
    }
    return Unpack(position);
  }

  ArrivalCheck arrival_;
  size_t finished_ = 0;  // Positions whose unpacking is queued.
};

}  // namespace

std::unique_ptr<WeightReceiver> NewCollectiveReceiver(const WeightReceiver::Setup& setup) {
  return std::make_unique<CollectiveReceiver>(setup);
}

}  // namespace offloadd
