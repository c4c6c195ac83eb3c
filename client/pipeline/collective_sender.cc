#include <algorithm>
#include <map>
#include <numeric>
#include <vector>

#include "client/pipeline/gradient_sender.h"

namespace offloadd {
namespace {

class CollectiveSender final : public GradientSender {
 public:
  explicit CollectiveSender(const Setup& setup) : GradientSender(setup, setup.context.data()) {}

  void PlanGrew() override {
    GradientSender::PlanGrew();
    const size_t buckets = plan_.buckets().size();
    gone_.resize(buckets);
    fill_times_.resize(buckets);
    order_.resize(buckets);
    ForgetOrder();
  }

  Status Discard(int64_t begin_tensor, int64_t end_tensor) override {
    RETURN_IF_ERROR(GradientSender::Discard(begin_tensor, end_tensor));
    std::erase_if(
        late_, [&](const auto& entry) { return sent()[plan_.pieces()[entry.first].tensor] == 0; });
    return {};
  }

  Status Flush() override {
    RETURN_IF_ERROR(GradientSender::Flush());
    return order_learnt_ ? Status() : LearnOrder();
  }

  Flags LateBuckets() const override {
    Flags late(order_.size(), 0);
    for (const auto& [piece, sum] : late_) late[plan_.pieces()[piece].bucket] = 1;
    return late;
  }

  Status SendLate(const Flags& buckets) override {
    RETURN_IF_ERROR(ReserveAccumulators());
    for (const int64_t bucket : order_) {
      if (buckets[bucket] != 0) RETURN_IF_ERROR(Fatal(SendLateBucket(bucket)));
    }
    return {};
  }

  // The order decides which gradients are late, and so the last bits of their sums.
  void RecordIn(wire::Prepare& settings) const override {
    settings.clear_bucket_order();
    if (order_learnt_) settings.mutable_bucket_order()->Assign(order_.begin(), order_.end());
  }

  // An order that was recorded with other buckets is of no use.
  void Restore(const wire::Prepare& settings) override {
    ForgetOrder();
    std::vector<int64_t> order(settings.bucket_order().begin(), settings.bucket_order().end());
    std::vector<int64_t> sorted = order;
    std::ranges::sort(sorted);
    for (int64_t i = 0; i < std::ssize(sorted); ++i) {
      if (sorted[i] != i) return;
    }
    order_learnt_ = order.size() == order_.size();
    if (order_learnt_) order_ = std::move(order);
  }

 private:
  void ForgetOrder() {
    std::iota(order_.rbegin(), order_.rend(), 0);
    order_learnt_ = false;
  }

  // Reserving is collective, so it waits for the next pass or for the extra round.
  Status PrepareToSendAgain() override { return {}; }

  Status AnnouncePass() override {
    return exchange_.Announce(RankExchange::Intent::kPass, has_passes()).status();
  }

  Status PrepareForPass() override { return has_passes() ? ReserveAccumulators() : Status(); }

  Status SendPiece(int64_t piece, const char* grad, DType dtype, Stream stream) override {
    const int64_t bucket = plan_.pieces()[piece].bucket;
    fill_times_[bucket] = ++pieces_seen_;
    if (gone_[bucket] || buckets_.IsPacked(piece)) return KeepLate(piece, grad, dtype, stream);
    while (buckets_.NeedsLastBuffer(bucket) && order_[next_] != bucket) RETURN_IF_ERROR(SendNext());
    return buckets_.Pack(piece, grad, dtype, stream);
  }

  Status SendFullBuckets() override {
    while (next_ < order_.size() && buckets_.IsFull(order_[next_])) RETURN_IF_ERROR(SendNext());
    return {};
  }

  Status SendRestOfPass() override {
    while (next_ < order_.size()) RETURN_IF_ERROR(SendNext());
    gone_.assign(gone_.size(), false);
    next_ = 0;
    return {};
  }

  Status SendNext() {
    RETURN_IF_ERROR(context_.MayBlock());
    const int64_t bucket = order_[next_++];
    gone_[bucket] = true;
    return ReduceAndSend(bucket);
  }

  Status ReduceAndSend(int64_t bucket) {
    RETURN_IF_ERROR(buckets_.Reduce(bucket));
    return buckets_.Send(bucket);
  }

  Status KeepLate(int64_t piece, const char* grad, DType dtype, Stream stream) {
    RETURN_IF_ERROR(context_.MayBlock());
    const int64_t count = plan_.pieces()[piece].count;
    std::vector<char> copy(count * SizeOf(dtype));
    RETURN_IF_ERROR(context_.CopyAndAwait(copy.data(), grad, std::ssize(copy), stream));
    std::vector<float>& sum = late_[piece];
    sum.resize(count);
    WithType(dtype, [&]<typename T>(T) {
      const auto* values = reinterpret_cast<const T*>(copy.data());
      for (int64_t i = 0; i < count; ++i) sum[i] += Widen(values[i]);
    });
    return {};
  }

  Status SendLateBucket(int64_t bucket) {
    for (const int64_t piece : plan_.buckets()[bucket].pieces) {
      const auto node = late_.extract(piece);
      if (!node.empty()) RETURN_IF_ERROR(buckets_.PackFromHost(piece, node.mapped()));
    }
    return ReduceAndSend(bucket);
  }

  // After the first step with a plan, buckets go in the order in which they filled.
  Status LearnOrder() {
    peer::FillOrder mine;
    mine.mutable_times()->Assign(fill_times_.begin(), fill_times_.end());
    ASSIGN_OR_RETURN(const auto all, exchange_.Gather(context_.data(), mine));
    // The first rank that had a gradient for a bucket places it. One that none had goes last.
    std::vector<int64_t> times(order_.size(), INT64_MAX);
    for (size_t rank = 0; rank < all.size(); ++rank) {
      if (all[rank].times_size() != mine.times_size()) return UnreadableMessage(rank);
      for (int bucket = 0; bucket < mine.times_size(); ++bucket) {
        const int64_t time = all[rank].times(bucket);
        if (time > 0 && times[bucket] == INT64_MAX) times[bucket] = time;
      }
    }
    std::ranges::stable_sort(order_, {}, [&](int64_t bucket) { return times[bucket]; });
    order_learnt_ = true;
    return {};
  }

  std::vector<int64_t> order_;  // In which buckets are sent.
  size_t next_ = 0;             // Into order_.
  std::vector<bool> gone_;      // For each bucket: it was sent in this pass.

  bool order_learnt_ = false;
  int64_t pieces_seen_ = 0;
  std::vector<int64_t> fill_times_;  // For each bucket: pieces_seen_ when its last piece came.

  std::map<int64_t, std::vector<float>> late_;  // By piece.
};

}  // namespace

std::unique_ptr<GradientSender> NewCollectiveSender(const GradientSender::Setup& setup) {
  return std::make_unique<CollectiveSender>(setup);
}

}  // namespace offloadd
