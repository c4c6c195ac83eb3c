#include "server/rpc/public_service.h"

#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/synchronization/mutex.h"
#include "proto/health.grpc.pb.h"
#include "proto/offloadd.grpc.pb.h"
#include "server/inspect/inspection.h"
#include "server/inspect/state_slice.h"
#include "server/inspect/tensor_inspection.h"

namespace offloadd {
namespace {

namespace health = grpc::health::v1;

constexpr Seconds kWatchInterval(0.05);
constexpr Seconds kReaderTimeout(60);

// A stream holds a thread, and trainers' sessions need some.
class StreamLimit {
 public:
  Status Run(absl::FunctionRef<Status()> serve) {
    const absl::Cleanup leave = [this] { --open_; };
    if (++open_ <= kMostStreams) return serve();
    return Error(absl::StatusCode::kResourceExhausted, kMostStreams, " streams are open already");
  }

 private:
  static constexpr int kMostStreams = 64;
  std::atomic<int> open_ = 0;
};

struct Cancellation {
  // gRPC lets only one thread ask at a time.
  bool operator()() const {
    const absl::MutexLock lock(&mutex);
    return context.IsCancelled();
  }
  const grpc::ServerContext& context;
  mutable absl::Mutex mutex;
};

Status SendSlice(StateSlice slice, grpc::ServerContext& context,
                 grpc::ServerWriter<v1::ReadStateResponse>& writer) {
  std::atomic<int64_t> sent = 0;
  // A write has no deadline of its own.
  const std::jthread guard([&](const std::stop_token& stop) {
    for (int64_t seen = 0; SleepUnlessStopped(stop, kReaderTimeout);) {
      if (std::exchange(seen, sent) == sent) return context.TryCancel();
    }
  });
  for (; !slice.pieces.empty(); slice.pieces.pop_front(), ++sent) {
    if (!writer.Write(slice.pieces.front())) return absl::CancelledError("the reader has stopped");
  }
  return {};
}

class PublicService final : public v1::Offloadd::Service {
 public:
  PublicService(Registry& registry, Identify identify)
      : registry_(registry), identify_(std::move(identify)) {}

  grpc::Status GetStatus(grpc::ServerContext* context, const v1::GetStatusRequest* /*request*/,
                         v1::GetStatusResponse* response) override {
    return As(*context, [&](const Caller& /*caller*/) {
      *response = offloadd::GetStatus(registry_);
      return Status();
    });
  }

  grpc::Status ListJobs(grpc::ServerContext* context, const v1::ListJobsRequest* request,
                        v1::ListJobsResponse* response) override {
    return As(*context, [&](const Caller& caller) {
      *response = offloadd::ListJobs(registry_, caller, request->recent_steps());
      return Status();
    });
  }

  grpc::Status InspectJob(grpc::ServerContext* context, const v1::InspectJobRequest* request,
                          v1::InspectJobResponse* response) override {
    return As(*context, [&](const Caller& caller) {
      return offloadd::InspectJob(registry_, caller, *request, Cancellation{*context}, *response);
    });
  }

  grpc::Status ReadState(grpc::ServerContext* context, const v1::ReadStateRequest* request,
                         grpc::ServerWriter<v1::ReadStateResponse>* writer) override {
    return As(*context, [&](const Caller& caller) {
      return streams_.Run([&]() -> Status {
        ASSIGN_OR_RETURN(StateSlice slice,
                         offloadd::ReadState(registry_, caller, *request, Cancellation{*context}));
        return SendSlice(std::move(slice), *context, *writer);
      });
    });
  }

  grpc::Status WatchSteps(grpc::ServerContext* context, const v1::WatchStepsRequest* request,
                          grpc::ServerWriter<v1::StepEvent>* writer) override {
    return As(*context, [&](const Caller& caller) {
      return streams_.Run([&]() -> Status {
        if (!request->id().empty())
          RETURN_IF_ERROR(ShardsOf(registry_, caller, request->id()).status());
        StepWatch watch(registry_, caller, request->id());
        writer->SendInitialMetadata();  // From here on, the caller misses no step.
        while (!watch.job_has_gone() && !context->IsCancelled()) {
          std::this_thread::sleep_for(kWatchInterval);
          for (const v1::StepEvent& event : watch.Poll()) writer->Write(event);
        }
        return {};
      });
    });
  }

  grpc::Status DropJob(grpc::ServerContext* context, const v1::DropJobRequest* request,
                       v1::DropJobResponse* response) override {
    return As(*context, [&](const Caller& caller) -> Status {
      if (!caller.MayTrain()) return absl::PermissionDeniedError(kOnlyInspectsMessage);
      ASSIGN_OR_RETURN(const int64_t shards,
                       registry_.Drop(request->id(), caller, request->force()));
      response->set_shards(shards);
      return {};
    });
  }

 private:
  grpc::Status As(const grpc::ServerContext& context,
                  absl::FunctionRef<Status(const Caller&)> answer) const {
    const auto caller = identify_(context);
    try {
      return ToGrpc(caller.ok() ? answer(*caller) : caller.status());
    } catch (const std::system_error&) {
      return ToGrpc(NoThreads());
    }
  }

  Registry& registry_;
  const Identify identify_;
  StreamLimit streams_;
};

class HealthService final : public health::Health::Service {
 public:
  using Response = health::HealthCheckResponse;

  explicit HealthService(const Registry& registry) : registry_(registry) {}

  grpc::Status Check(grpc::ServerContext* /*context*/, const health::HealthCheckRequest* request,
                     Response* response) override {
    response->set_status(StatusOf(request->service()));
    if (response->status() != Response::SERVICE_UNKNOWN) return grpc::Status::OK;
    return {grpc::NOT_FOUND, "the only service is offloadd.v1.Offloadd"};
  }

  grpc::Status Watch(grpc::ServerContext* context, const health::HealthCheckRequest* request,
                     grpc::ServerWriter<Response>* writer) override {
    return ToGrpc(streams_.Run([&] {
      for (Response last; !context->IsCancelled(); std::this_thread::sleep_for(kWatchInterval)) {
        if (last.status() == StatusOf(request->service())) continue;
        last.set_status(StatusOf(request->service()));
        writer->Write(last);
      }
      return Status();
    }));
  }

 private:
  Response::ServingStatus StatusOf(const std::string& service) const {
    if (!service.empty() && service != v1::Offloadd::service_full_name())
      return Response::SERVICE_UNKNOWN;
    return registry_.stopping() ? Response::NOT_SERVING : Response::SERVING;
  }

  const Registry& registry_;
  StreamLimit streams_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewPublicService(Registry& registry, Identify identify) {
  return std::make_unique<PublicService>(registry, std::move(identify));
}

std::unique_ptr<grpc::Service> NewHealthService(const Registry& registry) {
  return std::make_unique<HealthService>(registry);
}

}  // namespace offloadd
