#include "server/shard/block_loop.h"

namespace offloadd {
namespace {

using Use = Sweep::Use;

// One block's way through load, work and keep. No worker waits for a disk: each stage is called
// back by the one before.
class Visit : public std::enable_shared_from_this<Visit> {
 public:
  Visit(const Sweep& sweep, const Layout& layout, std::shared_ptr<Work> work, int64_t index)
      : sweep_(sweep),
        stop_(sweep.stops[index]),
        block_(layout.blocks[stop_.block]),
        work_(std::move(work)),
        index_(index) {}

  // State before sums, always, so that two stores' buffers are never waited for in a circle.
  void Start() {
    if (stop_.state == Use::kNone) return LoadSums();
    Load(block_.extent->state(), stop_.state, pages_.state, &Visit::LoadSums);
  }

 private:
  void LoadSums() {
    if (stop_.sums == Use::kNone) return Run();
    Load(block_.extent->sums(), stop_.sums, pages_.sums, &Visit::Run);
  }

  void Load(Store& store, Use use, Page& page, void (Visit::*next)()) {
    store.Load(block_.index, use != Use::kReplace,
               [self = shared_from_this(), &page, next](StatusOr<Page> loaded) {
                 if (!loaded.ok()) return self->End(loaded.status());
                 page = *std::move(loaded);
                 ((*self).*next)();
               });
  }

  void Run() {
    const bool sums = stop_.sums >= Use::kChange;
    const Page& page = sums ? pages_.sums : pages_.state;
    if (sweep_.stamp != 0 && page.stamp == sweep_.stamp) return End({});
    sweep_.work(index_, block_, pages_);
    if (!sums && stop_.state < Use::kChange) return End({});
    (sums ? block_.extent->sums() : block_.extent->state())
        .Keep(block_.index, page, sweep_.stamp,
              [self = shared_from_this()](const Status& status) { self->End(status); });
  }

  void End(const Status& status) {
    if (status.ok() && sweep_.kept) sweep_.kept(index_, block_, pages_);
    pages_ = {};
    work_->Finish(index_, status);
  }

  const Sweep& sweep_;  // The work's.
  const Sweep::Stop stop_;
  const Block& block_;
  const std::shared_ptr<Work> work_;
  const int64_t index_;
  Pages pages_;
};

}  // namespace

std::shared_ptr<Work> WorkOf(const Layout& layout, Sweep sweep) {
  const int64_t count = std::ssize(sweep.stops);
  return std::make_shared<Work>(
      count, [&layout, sweep = std::move(sweep)](int64_t index, const std::shared_ptr<Work>& work) {
        std::make_shared<Visit>(sweep, layout, work, index)->Start();
      });
}

}  // namespace offloadd
