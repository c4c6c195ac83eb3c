#ifndef TESTS_BENCH_BARE_SHARD_H_
#define TESTS_BENCH_BARE_SHARD_H_

#include "client/runtime/plan.h"
#include "proto/limits.h"
#include "tests/bench/common.h"

namespace offloadd {

// A shard of bf16 tensors behind a real transport, without the pipeline around it.
class BareShard {
 public:
  static std::vector<TensorSpec> Tensors(const std::vector<int64_t>& sizes) {
    std::vector<TensorSpec> tensors(sizes.size());
    for (size_t i = 0; i < sizes.size(); ++i) {
      tensors[i].description.set_name(absl::StrCat("tensor", i));
      tensors[i].description.add_shape(sizes[i]);
      tensors[i].description.set_dtype(static_cast<int>(DType::kBFloat16));
      tensors[i].description.set_slot_dtype(static_cast<int>(DType::kBFloat16));
    }
    return tensors;
  }

  // `open` gives the store, the accumulation and the ranks.
  Status Open(const char* where, const std::vector<int64_t>& sizes, const wire::Open& open = {}) {
    return Open(where, Tensors(sizes), open);
  }

  Status Open(const char* where, std::vector<TensorSpec> tensors, wire::Open open) {
    open.set_version(kProtocolVersion);
    open.set_world_size(std::max(open.world_size(), 1));
    open.set_job_id(std::random_device()());
    ASSIGN_OR_RETURN(const Address address, Address::Resolve(where));
    ASSIGN_OR_RETURN(transport_, Connect(address, open, *device_, {Seconds(600)}));
    const bool is_presharded = tensors.front().part.has_value();
    plan_ = std::make_unique<Plan>(is_presharded ? 0 : open.rank(),
                                   is_presharded ? 1 : open.world_size(), kDefaultBucketElements);
    wire::Request request;
    RETURN_IF_ERROR(plan_->Append(std::move(tensors), *request.mutable_add()));
    return transport_->Add(request, plan_->largest_slice_bytes());
  }

  const Plan& plan() const { return *plan_; }
  Transport& transport() const { return *transport_; }

  void FillSlots() const {
    static const std::vector<BFloat16> gradient = RandomValues(kDefaultBucketElements);
    for (const Bucket& bucket : plan_->buckets()) {
      memcpy(transport_->Window(bucket.slice, 0), gradient.data(), bucket.slice.bytes);
    }
  }

  Status Deliver() {
    wire::Request request;
    request.mutable_deliver()->set_end(plan_->segment_count());
    request.mutable_deliver()->set_number(++deliveries_);
    return Call(request);
  }

  // Prepares and commits.
  Status StartUpdate() {
    wire::Request request;
    request.mutable_prepare()->set_sequence(++sequence_);
    request.mutable_prepare()->set_loss_scale(1);
    wire::Group& group = *request.mutable_prepare()->add_groups();
    group.set_lr(1e-3);
    group.set_beta1(0.9);
    group.set_beta2(0.999);
    group.set_eps(1e-8);
    group.set_weight_decay(0.01);
    group.set_decoupled(true);
    RETURN_IF_ERROR(Call(request));
    request.mutable_commit()->set_epoch(transport_->epoch());
    request.mutable_commit()->set_sequence(sequence_);
    request.mutable_commit()->set_scale(0.5);
    request.mutable_commit()->set_updated(Flags(plan_->tensor_count(), 1));
    return Call(request);
  }

  Status AwaitWeights() const {
    wire::Request request;
    request.mutable_await()->set_end(plan_->segment_count());
    return Call(request);
  }

 private:
  Status Call(const wire::Request& request) const {
    wire::Reply reply;
    return transport_->Call(request, reply);
  }

  std::unique_ptr<Device> device_ = NewHostDevice();
  std::unique_ptr<Plan> plan_;
  std::unique_ptr<Transport> transport_;
  int64_t deliveries_ = 0, sequence_ = 0;
};

}  // namespace offloadd

#endif  // TESTS_BENCH_BARE_SHARD_H_
