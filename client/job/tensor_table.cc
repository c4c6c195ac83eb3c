#include "client/job/tensor_table.h"

#include <iterator>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/text.h"
#include "client/job/tensor_pairing.h"

namespace offloadd {
namespace {

std::string DescriptionOf(const TensorSpec& tensor) {
  return absl::StrCat("tensor ", Quoted(tensor.name()), " [",
                      absl::StrJoin(tensor.description.shape(), ", "), "] ", NameOf(tensor.dtype()),
                      " with ", NameOf(tensor.slot_dtype()), " gradients in group ",
                      tensor.description.group(), tensor.sharded ? ", sharded" : "",
                      tensor.duplicate ? ", duplicate" : "");
}

}  // namespace

StatusOr<int64_t> TensorTable::IndexOf(int64_t tensor) const {
  if (tensor >= 0 && tensor < plan_.tensor_count()) return plan_index_[tensor];
  return Invalid("there is no tensor ", tensor, " in a job of ", plan_.tensor_count());
}

Status TensorTable::CheckArray(const TensorSpec& tensor, const char* role, const void* array,
                               DType dtype) const {
  if (tensor.is_empty()) return {};
  const bool usable = array != nullptr && reinterpret_cast<uintptr_t>(array) % SizeOf(dtype) == 0;
  Status status = usable ? context_.device().CheckPointer(array) : Invalid("is null or misaligned");
  if (!absl::IsInvalidArgument(status)) return status;
  return Invalid("the pointer to the ", role, " of tensor ", Quoted(tensor.name()), " ",
                 status.message());
}

Status TensorTable::Check(const GivenTensors& tensors) const {
  RETURN_IF_ERROR(tensors.status());
  for (const TensorSpec& tensor : *tensors) {
    ASSIGN_OR_RETURN(const Selection selection, tensor.selection());
    if (const Share part = tensor.part.value_or(Share());
        part.offset < 0 || part.count < 0 || part.count > selection.size() - part.offset) {
      return Invalid("this rank's part lies outside tensor ", Quoted(tensor.name()));
    }
    RETURN_IF_ERROR(CheckArray(tensor, "weights", tensor.weights, tensor.dtype()));
  }
  return {};
}

Status TensorTable::CompareWithOtherRanks(const std::vector<TensorSpec>& tensors) {
  std::vector<std::string> lines = {absl::StrCat("buckets of ", plan_.bucket_elements(),
                                                 " elements",
                                                 options_.accumulate ? " and accumulation" : "")};
  for (size_t i = 0; context_.data().size() > 1 && i < tensors.size(); ++i) {
    lines.push_back(DescriptionOf(tensors[i]));
  }
  RETURN_IF_ERROR(exchange_.Compare(context_.data(), lines));
  return distribution_.CheckParts(tensors);
}

Status TensorTable::Add(GivenTensors tensors, Stream stream) {
  RETURN_IF_ERROR(pipeline_.sender().CheckOutsidePass("tensors cannot be added"));
  RETURN_IF_ERROR(pipeline_.receiver().Drain());
  RETURN_IF_ERROR(context_.AwaitWorker());
  RETURN_IF_ERROR(exchange_.Announce(RankExchange::Intent::kAdd).status());
  Status status = edits_.Scan(stream);
  status.Update(Check(tensors));
  RETURN_IF_ERROR(exchange_.Agree(context_.data(), status));
  RETURN_IF_ERROR(CompareWithOtherRanks(*tensors));

  const int64_t first = plan_.tensor_count();
  RETURN_IF_ERROR(Extend(*std::move(tensors)));
  PlanGrew();
  for (int64_t index = first; index < plan_.tensor_count(); ++index) plan_index_.push_back(index);
  // The shard has grown, and without their weights its new tensors are of no use.
  return exchange_.Agree(context_.data(), Fatal(edits_.TakeNewWeights(first)));
}

Status TensorTable::Extend(std::vector<TensorSpec> tensors) {
  wire::Request request;
  Status status = plan_.Append(std::move(tensors), *request.mutable_add());
  const bool planned = status.ok();
  if (planned) status = context_.transport().Add(request, plan_.largest_slice_bytes());
  const bool admitted = status.ok();
  if (status.ok()) status = context_.GrowBuffers(plan_.largest_slice_bytes() * plan_.slices());
  if (status.ok()) status = edits_.MakeRoom();
  if (status.ok()) status = guess_.RequireMemory();
  status = exchange_.Agree(context_.data(), status);
  if (status.ok()) return {};
  if (planned) plan_.UndoAppend();
  if (admitted) RETURN_IF_ERROR(context_.transport().Retract(request.add().number()));
  return status;
}

void TensorTable::PlanGrew() {
  pipeline_.sender().PlanGrew();
  edits_.PlanGrew();
}

Status TensorTable::Rebind(int64_t tensor, void* weights) {
  ASSIGN_OR_RETURN(const int64_t index, IndexOf(tensor));
  const TensorSpec& spec = plan_.tensor(index);
  RETURN_IF_ERROR(CheckArray(spec, "weights", weights, spec.dtype()));
  RETURN_IF_ERROR(pipeline_.receiver().Drain());
  plan_.set_weights(index, weights);
  return {};
}

Status TensorTable::Adopt(std::vector<TensorSpec> tensors, const wire::ShardProgress& shard,
                          const std::string& source) {
  plan_.set_bucket_elements(shard.open().bucket_elements());
  std::vector<wire::Tensor> stored;
  std::vector<size_t> extent_ends;
  const auto pair = [&]() -> Status {
    wire::Request request;
    for (int64_t extent = 0; extent < shard.extents(); ++extent) {
      request.mutable_describe()->set_extent(extent);
      ASSIGN_OR_RETURN(const wire::Reply reply, context_.Call(request));
      stored.insert(stored.end(), reply.add().tensors().begin(), reply.add().tensors().end());
      extent_ends.push_back(stored.size());
    }
    ASSIGN_OR_RETURN(plan_index_, PairWithSavedTensors(tensors, stored, source, nullptr));
    return {};
  };
  RETURN_IF_ERROR(exchange_.Agree(context_.data(), pair()));
  std::vector<TensorSpec> ordered(tensors.size());
  for (size_t t = 0; t < tensors.size(); ++t) {
    ordered[plan_index_[t]] = std::move(tensors[t]);
    ordered[plan_index_[t]].description = std::move(stored[plan_index_[t]]);
  }
  const auto at = [&](int64_t index) { return std::make_move_iterator(ordered.begin() + index); };
  for (const size_t end : extent_ends) RETURN_IF_ERROR(Extend({at(plan_.tensor_count()), at(end)}));
  PlanGrew();
  return {};
}

}  // namespace offloadd
