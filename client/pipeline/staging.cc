#include "client/pipeline/staging.h"

namespace offloadd {
namespace {

class BufferStaging final : public Staging {
 public:
  explicit BufferStaging(JobContext& context) : context_(context) {}

  char* StartOf(const Bucket& /*bucket*/, int buffer) const override {
    return context_.buffer(buffer).data;
  }
  bool PacksInWindows() const override { return false; }
  Status AwaitPackable(BackgroundWorker::TaskId /*delivery*/) const override { return {}; }
  Status CopyToWindow(const Run& run, int buffer, char* window) const override {
    return Copy(window + run.window_offset, context_.buffer(buffer).data + run.buffer_offset, run);
  }
  Status CopyFromWindow(const Run& run, int buffer, const char* window) const override {
    return Copy(context_.buffer(buffer).data + run.buffer_offset, window + run.window_offset, run);
  }

 private:
  Status Copy(char* to, const char* from, const Run& run) const {
    return context_.device().Copy(to, from, run.slots.bytes, context_.copy_stream());
  }

  JobContext& context_;
};

class WindowStaging final : public Staging {
 public:
  explicit WindowStaging(JobContext& context) : context_(context) {}

  char* StartOf(const Bucket& bucket, int buffer) const override {
    return context_.transport().Window(bucket.slice, buffer);
  }

  bool PacksInWindows() const override { return true; }

  // The daemon may still be reading these slots for the pass before.
  Status AwaitPackable(BackgroundWorker::TaskId delivery) const override {
    return context_.AwaitTask(delivery);
  }

  Status CopyToWindow(const Run& /*run*/, int /*buffer*/, char* /*window*/) const override {
    return {};
  }
  Status CopyFromWindow(const Run& /*run*/, int /*buffer*/, const char* /*window*/) const override {
    return {};
  }

 private:
  JobContext& context_;
};

}  // namespace

std::unique_ptr<Staging> NewBufferStaging(JobContext& context) {
  return std::make_unique<BufferStaging>(context);
}

std::unique_ptr<Staging> NewWindowStaging(JobContext& context) {
  return std::make_unique<WindowStaging>(context);
}

}  // namespace offloadd
