#ifndef TESTS_BENCH_BARE_SHARD_H_
#define TESTS_BENCH_BARE_SHARD_H_

#include "client/plan.h"
#include "proto/limits.h"
#include "tests/bench/common.h"

namespace offloadd {

// A shard of equal bf16 layers behind a real transport, without the pipeline around it.
struct BareShard {
  Status Open(const char* where, int64_t parameters, wire::Storage storage = wire::STORAGE_RAM) {
    wire::Open open;
    open.set_version(kProtocolVersion);
    open.set_world_size(1);
    open.set_storage(storage);
    ASSIGN_OR_RETURN(const Address address, Address::Resolve(where));
    ASSIGN_OR_RETURN(transport, Connect(address, open, *device, Seconds(60)));
    std::vector<TensorSpec> tensors(kLayers);
    for (int i = 0; i < kLayers; ++i) {
      tensors[i].description.set_name(absl::StrCat("layer", i));
      tensors[i].description.add_shape(parameters / kLayers);
      tensors[i].description.set_dtype(static_cast<int>(DType::kBFloat16));
      tensors[i].description.set_slot_dtype(static_cast<int>(DType::kBFloat16));
    }
    wire::Request request;
    RETURN_IF_ERROR(plan.Append(std::move(tensors), *request.mutable_add()));
    return transport->Add(request, plan.largest_slice_bytes());
  }

  Plan plan{0, 1, 1 << 23};
  std::unique_ptr<Device> device = NewHostDevice();
  std::unique_ptr<Transport> transport;
};

inline Status DeliverAndPrepare(BareShard& shard, const std::vector<BFloat16>& gradient,
                                int64_t sequence) {
  for (const Bucket& bucket : shard.plan.buckets()) {
    memcpy(shard.transport->Window(bucket.slice, 0), gradient.data(), bucket.slice.bytes);
  }
  wire::Request request;
  wire::Reply reply;
  request.mutable_deliver()->set_end(shard.plan.segment_count());
  request.mutable_deliver()->set_number(sequence);
  RETURN_IF_ERROR(shard.transport->Call(request, reply));
  request.mutable_prepare()->set_sequence(sequence);
  request.mutable_prepare()->set_loss_scale(1);
  wire::Group& group = *request.mutable_prepare()->add_groups();
  group.set_lr(1e-3);
  group.set_beta1(0.9);
  group.set_beta2(0.999);
  group.set_eps(1e-8);
  group.set_weight_decay(0.01);
  group.set_decoupled(true);
  return shard.transport->Call(request, reply);
}

// From sending the commit to hearing that the last weight is ready.
inline StatusOr<double> TimeUpdate(BareShard& shard, int64_t sequence) {
  wire::Request request;
  wire::Reply reply;
  request.mutable_commit()->set_epoch(shard.transport->epoch());
  request.mutable_commit()->set_sequence(sequence);
  request.mutable_commit()->set_scale(0.5);
  request.mutable_commit()->set_updated(Flags(kLayers, 1));
  const Clock::time_point start = Clock::now();
  RETURN_IF_ERROR(shard.transport->Call(request, reply));
  request.mutable_await()->set_end(shard.plan.segment_count());
  RETURN_IF_ERROR(shard.transport->Call(request, reply));
  return SecondsSince(start);
}

}  // namespace offloadd

#endif  // TESTS_BENCH_BARE_SHARD_H_
