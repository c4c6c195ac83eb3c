#include "server/shard/block_loop.h"

#include <utility>

namespace offloadd {
namespace {

using Use = BlockLoop::Use;

// Loads one block, runs the loop's body on it, and has the store keep the change. A store answers
// through a callback, which goes on with the next of these, so no worker ever waits for a disk.
class BlockTask : public std::enable_shared_from_this<BlockTask> {
 public:
  BlockTask(const BlockLoop& loop, const Layout& layout, std::shared_ptr<Work> work, int64_t index)
      : loop_(loop),
        item_(loop.items[index]),
        block_(layout.blocks[item_.block]),
        work_(std::move(work)),
        index_(index) {}

  // State before sums, always, so that two stores' buffers are never waited for in a circle.
  void Start() {
    if (item_.state == Use::kNone) return LoadSums();
    Load(block_.extent->state(), item_.state, pages_.state, &BlockTask::LoadSums);
  }

 private:
  void LoadSums() {
    if (item_.sums == Use::kNone) return Run();
    Load(block_.extent->sums(), item_.sums, pages_.sums, &BlockTask::Run);
  }

  void Load(Store& store, Use use, Page& page, void (BlockTask::*next)()) {
    store.Load(block_.index, use != Use::kReplace,
               [self = shared_from_this(), &page, next](StatusOr<Page> loaded) {
                 if (!loaded.ok()) return self->End(loaded.status());
                 page = *std::move(loaded);
                 ((*self).*next)();
               });
  }

  void Run() {
    const bool sums = item_.sums >= Use::kChange;
    const Page& page = sums ? pages_.sums : pages_.state;
    if (loop_.stamp != 0 && page.stamp == loop_.stamp) return End({});
    loop_.body(index_, block_, pages_);
    if (!sums && item_.state < Use::kChange) return End({});
    (sums ? block_.extent->sums() : block_.extent->state())
        .Keep(block_.index, page, loop_.stamp,
              [self = shared_from_this()](const Status& status) { self->End(status); });
  }

  void End(const Status& status) {
    if (status.ok() && loop_.after_keep) loop_.after_keep(index_, block_, pages_);
    pages_ = {};
    work_->Finish(index_, status);
  }

  const BlockLoop& loop_;  // The work's.
  const BlockLoop::Item item_;
  const Block& block_;
  const std::shared_ptr<Work> work_;
  const int64_t index_;
  Pages pages_;
};

}  // namespace

std::shared_ptr<Work> WorkOf(const Layout& layout, BlockLoop loop) {
  const int64_t count = std::ssize(loop.items);
  return std::make_shared<Work>(
      count, [&layout, loop = std::move(loop)](int64_t index, const std::shared_ptr<Work>& work) {
        std::make_shared<BlockTask>(loop, layout, work, index)->Start();
      });
}

Status RunLoop(Pool& pool, const Layout& layout, BlockLoop loop) {
  return pool.Start(WorkOf(layout, std::move(loop)))->AwaitAll();
}

}  // namespace offloadd
