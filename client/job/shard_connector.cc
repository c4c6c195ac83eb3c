#include "client/job/shard_connector.h"

#include <cerrno>
#include <optional>
#include <string>
#include <utility>

#include "base/text.h"
#include "client/job/tensor_pairing.h"
#include "proto/limits.h"

namespace offloadd {

Status ShardConnector::CompareOptions() {
  peer::Opening mine;
  mine.set_job_id(RandomId());
  mine.set_description(absl::StrCat(
      options_.presharded ? "presharded " : "", "job ", Quoted(options_.name), " with ",
      DescriptionOf(options_.rule()),
      options_.average_decay ? absl::StrCat(" of decay ", *options_.average_decay) : "",
      options_.attach ? ", attaching" : "",
      options_.resume_folder.empty() ? "" : ", resuming from a folder"));
  ASSIGN_OR_RETURN(const auto all, exchange_.GatherAll(mine));
  const peer::Opening& first = all[0][0];
  identity_.set_job_id(first.job_id());
  for (const auto& stage : all) {
    for (const peer::Opening& theirs : stage) {
      if (theirs.description() == first.description()) continue;
      return Invalid("the ranks differ: one opens ", first.description(), " and another ",
                     theirs.description());
    }
  }
  return CheckJobName(options_.name);
}

Status ShardConnector::Create(GivenTensors tensors, wire::Mode mode) {
  context_.set_transport(nullptr);
  // All shards exist before any takes memory, so that those on one node can share it.
  RETURN_IF_ERROR(exchange_.AgreeAll(Connect(mode)));
  return exchange_.Agree(context_.model(), tensors_.Add(std::move(tensors), options_.stream));
}

StatusOr<wire::Reply> ShardConnector::Attach() {
  RETURN_IF_ERROR(exchange_.AgreeAll(Connect(wire::MODE_ATTACH)));
  wire::Reply reply = context_.transport().session().open_reply();
  if (!reply.has_progress()) context_.set_transport(nullptr);
  return reply;
}

StatusOr<Address> ShardConnector::FindDaemon() const {
  return Address::Resolve(options_.address, options_.nvme_dir);
}

Status ShardConnector::Connect(wire::Mode mode) {
  identity_.set_version(kProtocolVersion);
  identity_.set_mode(mode);
  identity_.set_name(options_.name);
  identity_.set_program(std::string(program_invocation_short_name).substr(0, 200));
  identity_.set_rank(context_.data().rank());
  identity_.set_world_size(context_.data().size());
  identity_.set_model_parallel_rank(context_.model().rank());
  identity_.set_model_parallel_size(context_.model().size());
  identity_.set_accumulate(options_.accumulate);
  identity_.set_storage(options_.storage);
  identity_.set_algorithm(options_.algorithm);
  identity_.set_state_format(static_cast<wire::StateFormat>(options_.state_format));
  identity_.set_averaged(options_.average_decay.has_value());
  identity_.set_bucket_elements(tensors_.plan().bucket_elements());
  identity_.set_timeout_seconds(context_.wait_limit().timeout.count());
  ASSIGN_OR_RETURN(const Address address, FindDaemon());
  const std::optional<int> node = context_.device().NearestNode();
  if (node && !address.socket.empty()) identity_.set_numa_node(*node);
  ASSIGN_OR_RETURN(auto transport,
                   offloadd::Connect(address, identity_, context_.device(), context_.wait_limit()));
  context_.set_transport(std::move(transport));
  return {};
}

StatusOr<ShardReader> ShardConnector::ReadOwnShard() const {
  wire::Open which = identity_;
  which.set_epoch(context_.transport().epoch());
  return ShardReader::Open(context_.transport().session().address(), which, context_.wait_limit());
}

StatusOr<ShardReader> ShardConnector::ReadNamedShard(const Address& address) const {
  wire::Open which;
  which.set_name(options_.name);
  which.set_rank(context_.data().rank());
  which.set_model_parallel_rank(context_.model().rank());
  return ShardReader::Open(address, which, context_.wait_limit());
}

void ShardConnector::Leave(bool keep) {
  if (!context_.connected() || !context_.AwaitWorker().ok()) return;
  wire::Request request;
  request.mutable_close()->set_keep(keep);
  request.mutable_close()->set_clean(keep);
  // A script should not hang at its end because the service was stopped.
  context_.transport().session().set_restart_timeout(Seconds(5));
  context_.Call(request).IgnoreError();
}

}  // namespace offloadd
