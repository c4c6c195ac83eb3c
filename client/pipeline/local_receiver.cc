#include "client/pipeline/weight_receiver.h"

namespace offloadd {
namespace {

class LocalReceiver final : public WeightReceiver {
 public:
  explicit LocalReceiver(const Setup& setup) : WeightReceiver(setup) {}

  Status Open() override { return {}; }

 private:
  void PostFirstTasks() override {
    for (size_t position = 0; position < queue().size(); ++position) {
      tasks_[position] = context_.worker().Post([this, position] { return Receive(position); });
    }
  }

  Status FinishThrough(size_t position) override { return context_.AwaitTask(tasks_[position]); }
  Status VerifyArrival() override { return {}; }

  Status Receive(size_t position) {
    RETURN_IF_ERROR(Fetch(position));
    const auto span = context_.WorkerSpan("unpack", queue()[position]);
    RETURN_IF_ERROR(WaitForFetch(position));
    return Unpack(position);
  }
};

}  // namespace

std::unique_ptr<WeightReceiver> NewLocalReceiver(const WeightReceiver::Setup& setup) {
  return std::make_unique<LocalReceiver>(setup);
}

}  // namespace offloadd
