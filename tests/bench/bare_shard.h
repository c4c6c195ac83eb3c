#ifndef TESTS_BENCH_BARE_SHARD_H_
#define TESTS_BENCH_BARE_SHARD_H_

#include "client/plan.h"
#include "proto/limits.h"
#include "tests/bench/common.h"

namespace offloadd {

// A shard of equal bf16 layers behind a real transport, without the pipeline around it.
struct BareShard {
  Status Open(const char* where, int64_t parameters) {
    wire::Open open;
    open.set_version(kProtocolVersion);
    open.set_world_size(1);
    ASSIGN_OR_RETURN(const Address address, Address::Resolve(where));
    const auto connect = address.socket.empty() ? ConnectRemote : ConnectLocal;
    ASSIGN_OR_RETURN(transport, connect(address, open, *device, Seconds(60)));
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

}  // namespace offloadd

#endif  // TESTS_BENCH_BARE_SHARD_H_
