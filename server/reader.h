#ifndef SERVER_READER_H_
#define SERVER_READER_H_

#include "proto/limits.h"
#include "server/leases.h"

namespace offloadd {

// A session's side of a lease: it answers Describe and Fetch. One thread at a time.
class Reader {
 public:
  static constexpr int64_t kWindowBytes = 3 * kMaxFetchElements * 4;

  // `tensor_steps` are those of the leased step.
  Reader(std::shared_ptr<Leases> leases, std::shared_ptr<Leases::Lease> lease,
         std::vector<int64_t> tensor_steps, int states, Resources& resources)
      : leases_(std::move(leases)),
        lease_(std::move(lease)),
        tensor_steps_(std::move(tensor_steps)),
        states_(states),
        resources_(resources) {}
  ~Reader() { leases_->End(*lease_, "it was over"); }

  // Makes Fetch answer through shared memory, and returns its descriptor, which stays the reader's.
  StatusOr<int> OpenWindow();

  Status Describe(const wire::Describe& describe, wire::Reply& reply);
  Status Fetch(const wire::Fetch& fetch, wire::Reply& reply);

 private:
  const std::shared_ptr<Leases> leases_;
  const std::shared_ptr<Leases::Lease> lease_;
  const std::vector<int64_t> tensor_steps_;
  const int states_;
  Resources& resources_;
  Region window_;
  int64_t position_ = 0;
};

// Answers a Describe, with `steps` for each tensor of the layout.
Status DescribeExtent(const Layout& layout, int64_t extent,
                      absl::FunctionRef<int64_t(int64_t tensor)> steps, wire::Reply& reply);

}  // namespace offloadd

#endif  // SERVER_READER_H_
