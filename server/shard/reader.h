#ifndef SERVER_SHARD_READER_H_
#define SERVER_SHARD_READER_H_

#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "proto/limits.h"
#include "server/shard/leases.h"

namespace offloadd {

// What the last step did to a shard's part of one tensor.
struct TensorStatistics {
  int64_t steps = 0;
  double gradient_squares = 0, update_squares = 0;
  int64_t non_finite_gradients = 0;
};

// Thread-safe. Whether the caller has given up.
using Cancelled = absl::FunctionRef<bool()>;

// Reads one whole step of a shard under a lease, which it ends when it is destroyed. It may outlive
// the shard. One thread at a time. Once the lease has ended, every read fails with kCancelled.
class Reader {
 public:
  // `tensors` are those of the leased step. Unless that is `whole`, Fetch fails so.
  Reader(std::shared_ptr<Leases> leases, std::shared_ptr<Leases::Lease> lease,
         std::vector<TensorStatistics> tensors, const UpdateRule& rule, Status whole,
         Resources& resources)
      : leases_(std::move(leases)),
        lease_(std::move(lease)),
        tensors_(std::move(tensors)),
        rule_(rule),
        whole_(std::move(whole)),
        resources_(resources) {}
  ~Reader() { leases_->End(*lease_, "it was over"); }

  // Makes Fetch answer through shared memory, and returns its descriptor, which stays the reader's.
  StatusOr<int> OpenWindow();

  Status Describe(const wire::Describe& describe, wire::Reply& reply);
  Status Fetch(const wire::Fetch& fetch, wire::Reply& reply);

  StatusOr<std::shared_ptr<const Layout>> layout() { return leases_->Advance(*lease_, 0); }
  const std::vector<TensorStatistics>& tensors() const { return tensors_; }
  const UpdateRule& rule() const { return rule_; }

  // In place of Fetch, and once: shows the state of these chunks, which ascend. `visit` runs on
  // several threads. Changes are let onto all other blocks as early as their order allows.
  Status Visit(std::span<const int64_t> chunks, Cancelled cancelled,
               absl::FunctionRef<void(const Chunk& chunk, const Page& state)> visit);

 private:
  const std::shared_ptr<Leases> leases_;
  const std::shared_ptr<Leases::Lease> lease_;
  const std::vector<TensorStatistics> tensors_;
  const UpdateRule& rule_;
  const Status whole_;
  Resources& resources_;
  Region window_;
  int64_t position_ = 0;
};

// Answers a Describe, with `steps` for each tensor of the layout.
Status DescribeExtent(const Layout& layout, int64_t extent,
                      absl::FunctionRef<int64_t(int64_t tensor)> steps, wire::Reply& reply);

}  // namespace offloadd

#endif  // SERVER_SHARD_READER_H_
