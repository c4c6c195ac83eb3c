// This rank's sessions with its daemon: to make a shard, to attach to one, to read it, to leave it.
#ifndef CLIENT_JOB_SHARD_CONNECTOR_H_
#define CLIENT_JOB_SHARD_CONNECTOR_H_

#include <cstdint>

#include "client/job/tensor_table.h"
#include "client/transport/shard_reader.h"

namespace offloadd {

// Knows under which identity the daemon has this rank's shard. The transport that it makes goes to
// the context.
//
// It borrows what it is made from. One thread at a time. A collective call fails on all ranks or on
// none, and after such a failure the job can only be closed.
class ShardConnector {
 public:
  ShardConnector(JobContext& context, RankExchange& exchange, const JobOptions& options,
                 TensorTable& tensors)
      : context_(context), exchange_(exchange), options_(options), tensors_(tensors) {}

  // Comes first. Refuses ranks that open different jobs, and settles on the job's id. Collective.
  Status CompareOptions();

  // Makes the shard, with `tensors`. `mode` is MODE_CREATE or MODE_REPLACE. Collective.
  Status Create(GivenTensors tensors, wire::Mode mode);

  // Fences out the trainer of the shard with the job's name, and returns the daemon's reply. If
  // that has no shard, the context is left without a transport. Collective.
  StatusOr<wire::Reply> Attach();

  // A job that takes a shard over goes on under that shard's id.
  void set_job_id(uint64_t id) { identity_.set_job_id(id); }

  // A second session, for a save, with a lease on the shard's current step.
  StatusOr<ShardReader> ReadOwnShard() const;

  // The same for the shard that Attach would find, whose trainer is left alone.
  StatusOr<ShardReader> ReadNamedShard(const Address& address) const;
  StatusOr<Address> FindDaemon() const;

  // Has the daemon free the shard, or keep it if it has a name. A failure is ignored.
  void Leave(bool keep);

 private:
  Status Connect(wire::Mode mode);

  JobContext& context_;
  RankExchange& exchange_;
  const JobOptions& options_;
  TensorTable& tensors_;

  wire::Open identity_;
};

}  // namespace offloadd

#endif  // CLIENT_JOB_SHARD_CONNECTOR_H_
