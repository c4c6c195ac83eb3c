#include "client/pipeline/weight_scanner.h"

#include <map>

namespace offloadd {

Status WeightScanner::Grow() {
  const size_t pieces = plan_.pieces().size();
  if (!enabled_ || pieces <= expected_.size()) return {};
  const auto bytes = static_cast<int64_t>(2 * pieces * sizeof(uint64_t));
  ASSIGN_OR_RETURN(sums_, context_.device().Allocate(bytes));
  expected_.resize(pieces);
  rewritten_.resize(pieces);
  return context_.device().Zero(sums_.get(), bytes, context_.work_stream());
}

uint64_t* WeightScanner::Rewriting(int64_t piece) {
  if (!enabled_) return nullptr;
  rewritten_[piece] = 1;
  return static_cast<uint64_t*>(sums_.get()) + 2 * piece + 1;
}

Status WeightScanner::Scan(Flags& edited) {
  const std::vector<Piece>& pieces = plan_.pieces();
  const std::set<int64_t> skipped = std::exchange(skipped_, {});
  if (!enabled_ || pieces.empty()) return {};
  const auto span = context_.TrainerSpan("look for edits");
  std::map<DType, std::vector<Move>> moves;
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (skipped.contains(pieces[i].tensor)) continue;
    const TensorSpec& tensor = plan_.tensor(pieces[i].tensor);
    moves[tensor.dtype()].push_back({tensor.WeightsAt(pieces[i].tensor_offset), nullptr,
                                     pieces[i].count, static_cast<uint64_t*>(sums_.get()) + 2 * i});
  }
  const Stream stream = context_.work_stream();
  for (const auto& [dtype, list] : moves)
    RETURN_IF_ERROR(context_.device().Run(list, dtype, dtype, stream));
  std::vector<uint64_t> sums(2 * pieces.size());
  const auto bytes = static_cast<int64_t>(sums.size() * sizeof(uint64_t));
  RETURN_IF_ERROR(context_.CopyAndAwait(sums.data(), sums_.get(), bytes, stream));
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (std::exchange(rewritten_[i], 0) != 0) expected_[i] = sums[2 * i + 1];
    if (skipped.contains(pieces[i].tensor)) continue;
    if (std::exchange(expected_[i], sums[2 * i]) != sums[2 * i]) edited[pieces[i].tensor] = 1;
  }
  return context_.device().Zero(sums_.get(), bytes, stream);
}

}  // namespace offloadd
