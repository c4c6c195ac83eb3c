#include "storage/state/disk_store.h"

#include "base/text.h"
#include "storage/io/checksum.h"

namespace offloadd {

DiskStore::DiskStore(Disk& disk, Io& io, StoreShape shape, UniqueFd fd, BlockPlace* places,
                     char* buffers, uint64_t seed)
    : disk_(disk), io_(io), shape_(shape), fd_(std::move(fd)), places_(places), seed_(seed) {
  for (int64_t i = 0; i < Disk::Depth(shape); ++i) {
    buffers_.push_back({buffers + i * Disk::SlotBytes(shape)});
  }
  std::vector<bool> taken(shape.blocks() + buffers_.size());
  for (int64_t block = 0; block < shape.blocks(); ++block) {
    if (places[block].writes > 0) taken[places[block].current().slot] = true;
  }
  for (int64_t slot = 0; slot < std::ssize(taken); ++slot) {
    if (!taken[slot]) spare_slots_.push_back(slot);
  }
}

DiskStore::~DiskStore() {
  const absl::MutexLock lock(&mutex_, absl::Condition(this, &DiskStore::IsIdle));
}

bool DiskStore::IsIdle() const { return std::ranges::none_of(buffers_, &Buffer::busy); }

void DiskStore::Load(int64_t block, bool contents, Loaded then) {
  const absl::MutexLock lock(&mutex_);
  waiters_.push_back({block, contents, std::move(then)});
  ServeWaiters();
}

void DiskStore::ReadAhead(int64_t first) {
  const absl::MutexLock lock(&mutex_);
  if (!waiters_.empty()) return;
  // A failure here is met again by the load that wants the block.
  for (int64_t b = first; b < std::min(first + std::ssize(buffers_), shape_.blocks()); ++b) {
    if (std::ranges::count(buffers_, b, &Buffer::block) == 0) {
      waiters_.push_back({b, true, [](const StatusOr<Page>&) {}});
    } else {
      std::ranges::find(buffers_, b, &Buffer::block)->released = ++releases_;
    }
  }
  ServeWaiters();
}

void DiskStore::ServeWaiters() {
  for (; !waiters_.empty(); waiters_.pop_front()) {
    auto buffer = std::ranges::find(buffers_, waiters_.front().block, &Buffer::block);
    if (buffer == buffers_.end()) {
      buffer = std::ranges::min_element(
          buffers_, {}, [](const Buffer& b) { return b.busy ? INT64_MAX : b.released; });
    }
    if (buffer->busy) return;
    buffer->busy = true;
    buffer->valid &= buffer->block == waiters_.front().block;
    buffer->block = waiters_.front().block;
    Fill(*buffer, std::move(waiters_.front()));
  }
}

void DiskStore::Fill(Buffer& buffer, Waiter waiter) {
  const BlockPlace& place = places_[buffer.block];
  if (buffer.valid || !waiter.contents || place.writes == 0) {
    return disk_.post_([this, &buffer, waiter = std::move(waiter)] {
      if (!buffer.valid && waiter.contents) {
        memset(buffer.data, 0, TransferOf(buffer, false, 0).size);
        buffer.valid = true;
      }
      Hand(buffer, {}, waiter.then);
    });
  }
  auto check = [this, &buffer, &place, then = std::move(waiter.then)](int64_t error) {
    const BlockPlace::Version& version = place.current();
    buffer.valid = error == 0 && ChecksumOf(buffer, version.stamp) == version.checksum;
    if (buffer.valid) return Hand(buffer, {}, then);
    const std::string why = error != 0 ? std::generic_category().message(static_cast<int>(error))
                                       : "its checksum is wrong: the disk gave back other data";
    Hand(buffer, Failure("read", buffer.block, why), then);
  };
  io_.Start(TransferOf(buffer, false, place.current().slot),
            [this, check = std::move(check)](int64_t error) {
              disk_.post_([check, error] { check(error); });
            });
}

void DiskStore::Hand(Buffer& buffer, const Status& status, const Loaded& then) {
  std::shared_ptr<Buffer> hold(&buffer, [this](Buffer* held) { Release(*held); });
  if (!status.ok()) {
    hold.reset();
    return then(status);
  }
  then(Page{shape_.schema.Locate(buffer.data, shape_.ElementsIn(buffer.block)), false,
            places_[buffer.block].current().stamp, std::move(hold)});
}

void DiskStore::Release(Buffer& buffer) {
  const absl::MutexLock lock(&mutex_);
  buffer.busy = false;
  buffer.released = ++releases_;
  ServeWaiters();
}

void DiskStore::Keep(int64_t block, const Page& page, int64_t stamp, Kept then) {
  Buffer& buffer = *static_cast<Buffer*>(page.hold.get());
  BlockPlace::Version next = {.checksum = ChecksumOf(buffer, stamp), .stamp = stamp};
  {
    const absl::MutexLock lock(&mutex_);
    next.slot = spare_slots_.front();
    spare_slots_.pop_front();
  }
  auto finish = [this, &buffer, block, next, then = std::move(then)](int64_t error) {
    BlockPlace& place = places_[block];
    int64_t freed = next.slot;
    buffer.valid = error == 0;
    if (buffer.valid) {
      freed = place.writes > 0 ? place.current().slot : -1;
      place.versions[(place.writes + 1) & 1] = next;
      Publish(place.writes, place.writes + 1);
    }
    if (freed >= 0) {
      const absl::MutexLock lock(&mutex_);
      spare_slots_.push_back(freed);
    }
    if (error == 0) return then({});
    then(Failure("write", block, std::generic_category().message(static_cast<int>(error))));
  };
  io_.Start(TransferOf(buffer, true, next.slot),
            [this, finish = std::move(finish)](int64_t error) mutable {
              disk_.post_([finish = std::move(finish), error] { finish(error); });
            });
}

Transfer DiskStore::TransferOf(const Buffer& buffer, bool write, int64_t slot) const {
  const int64_t bytes = RoundUp(shape_.BytesIn(buffer.block), Disk::kSector);
  return {write, fd_.get(), buffer.data, bytes, slot * Disk::SlotBytes(shape_)};
}

uint64_t DiskStore::ChecksumOf(const Buffer& buffer, int64_t stamp) const {
  const int64_t identity[] = {buffer.block, stamp};
  const size_t bytes = shape_.BytesIn(buffer.block);
  return Checksum({buffer.data, bytes},
                  Checksum({reinterpret_cast<const char*>(identity), sizeof identity}, seed_));
}

Status DiskStore::Failure(const char* verb, int64_t block, const std::string& why) const {
  return Error(absl::StatusCode::kDataLoss, "cannot ", verb, " block ", block,
               " of the job's state in ", Quoted(disk_.folder()), ": ", why);
}

}  // namespace offloadd
