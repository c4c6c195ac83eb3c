#include "client/transport/shard_reader.h"

#include "proto/limits.h"

namespace offloadd {

StatusOr<ShardReader> ShardReader::Open(const Address& address, wire::Open which,
                                        WaitLimit wait_limit) {
  which.set_version(kProtocolVersion);
  which.set_mode(wire::MODE_BORROW);
  ShardReader reader;
  ASSIGN_OR_RETURN(reader.session_, ReconnectingSession::Open(address, which, wait_limit));
  reader.progress_ = reader.session_->open_reply().progress();
  return reader;
}

Status ShardReader::Call(const wire::Request& request) {
  RETURN_IF_ERROR(session_->Call(request, reply_));
  // A restart ends the lease, and the new one will do only if nothing has changed in between.
  const wire::ShardProgress& now = session_->open_reply().progress();
  if (now.sequence() != progress_.sequence() || now.writes() != progress_.writes()) {
    return absl::CancelledError("the daemon was restarted, and has gone on to a later step");
  }
  if (const UniqueFd fd = session_->TakeOpenReplyFd(); fd.valid()) {
    ASSIGN_OR_RETURN(window_, Mapping::Create(fd.get(), kFetchWindowBytes));
  }
  return {};
}

Status ShardReader::Describe(wire::Add& all, std::vector<int64_t>& steps) {
  wire::Request request;
  for (int64_t extent = 0; extent < progress_.extents(); ++extent) {
    request.mutable_describe()->set_extent(extent);
    RETURN_IF_ERROR(Call(request));
    all.MergeFrom(reply_.add());
    steps.insert(steps.end(), reply_.tensor_steps().begin(), reply_.tensor_steps().end());
  }
  reply_ = {};
  return {};
}

StatusOr<std::string_view> ShardReader::NextWeights(bool average) {
  wire::Request request;
  request.mutable_fetch()->set_states(1);
  request.mutable_fetch()->set_average(average);
  return Next(std::move(request), sizeof(float));
}

StatusOr<std::string_view> ShardReader::NextPlanes(const UpdateRule& rule) {
  wire::Request request;
  request.mutable_fetch()->set_states(rule.schema.size());
  request.mutable_fetch()->set_stored(true);
  return Next(std::move(request), rule.schema.element_bytes());
}

StatusOr<std::string_view> ShardReader::Next(wire::Request request, int64_t element_bytes) {
  request.mutable_fetch()->set_position(position_);
  RETURN_IF_ERROR(Call(request));
  position_ += reply_.elements();
  const std::string_view from =
      window_.size() > 0 ? std::string_view(window_.data(), window_.size()) : reply_.data();
  const size_t bytes = reply_.elements() * element_bytes;
  if (bytes > from.size()) return absl::InternalError("the daemon's values did not arrive");
  return from.substr(0, bytes);
}

}  // namespace offloadd
