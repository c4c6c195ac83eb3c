#include <algorithm>

#include "client/pipeline/gradient_sender.h"

namespace offloadd {
namespace {

class LocalSender final : public GradientSender {
 public:
  LocalSender(const Setup& setup, Collective& this_rank) : GradientSender(setup, this_rank) {}

  // Not a zero for each bucket: presharded ranks may have different numbers of buckets, and their
  // votes must be of one size.
  Flags LateBuckets() const override { return {}; }
  Status SendLate(const Flags& /*buckets*/) override { return {}; }

  // The order of the buckets changes no result.
  void RecordIn(wire::Prepare& settings) const override { settings.clear_bucket_order(); }
  void Restore(const wire::Prepare& /*settings*/) override {}

 private:
  Status PrepareToSendAgain() override { return ReserveAccumulators(); }
  Status AnnouncePass() override { return {}; }
  Status PrepareForPass() override { return {}; }

  Status SendPiece(int64_t piece, const char* grad, DType dtype, Stream stream) override {
    const int64_t bucket = plan_.pieces()[piece].bucket;
    if (buckets_.IsPacked(piece)) RETURN_IF_ERROR(buckets_.Send(bucket));
    if (buckets_.NeedsLastBuffer(bucket)) RETURN_IF_ERROR(buckets_.Send(buckets_.open().front()));
    return buckets_.Pack(piece, grad, dtype, stream);
  }

  // Only the bucket of the last piece can have become full.
  Status SendFullBuckets() override {
    const auto full = std::ranges::find_if(buckets_.open(),
                                           [&](int64_t bucket) { return buckets_.IsFull(bucket); });
    return full == buckets_.open().end() ? Status() : buckets_.Send(*full);
  }

  Status SendRestOfPass() override {
    while (!buckets_.open().empty()) RETURN_IF_ERROR(buckets_.Send(buckets_.open().front()));
    return {};
  }
};

}  // namespace

std::unique_ptr<GradientSender> NewLocalSender(const GradientSender::Setup& setup,
                                               Collective& this_rank) {
  return std::make_unique<LocalSender>(setup, this_rank);
}

}  // namespace offloadd
