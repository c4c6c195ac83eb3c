// The simulation's device memory, pinning and copies.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "tests/sim/simulation.h"

namespace sim = offloadd::sim;

namespace {

constexpr size_t kSpace = size_t{8} << 30;

char* Reserve(int protection) {
  return static_cast<char*>(
      mmap(nullptr, kSpace, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

struct Range {
  size_t bytes;
  int device;
  int copies = 0;  // Queued, for a pinned range.
};
using Ranges = std::map<const char*, Range>;

char* const device_space = Reserve(PROT_NONE);
char* const backing_space = Reserve(PROT_READ | PROT_WRITE);

std::mutex mutex;
size_t handed_out = 0;  // Addresses are not reused, so that a use after free is caught.
Ranges allocations, pinned;
int64_t device_bytes[sim::kDevices];
sim::Report counts;

Range* Containing(Ranges& ranges, const void* pointer, size_t bytes) {
  const auto* start = static_cast<const char*>(pointer);
  auto after = ranges.upper_bound(start);
  if (after == ranges.begin()) return nullptr;
  --after;
  return start + bytes <= after->first + after->second.bytes ? &after->second : nullptr;
}

// Returns whether the range is pinned.
bool CountCopy(const void* host, size_t bytes, int change) {
  const std::lock_guard lock(mutex);
  Range* range = Containing(pinned, host, bytes);
  if (range != nullptr) range->copies += change;
  return range != nullptr;
}

char* Reach(const void* pointer, size_t bytes) {
  if (sim::IsDevicePointer(pointer)) return sim::Backing(pointer, bytes, sim::CurrentDevice());
  return static_cast<char*>(const_cast<void*>(pointer));
}

}  // namespace

namespace offloadd::sim {

bool IsDevicePointer(const void* pointer) {
  return pointer >= device_space && pointer < device_space + kSpace;
}

char* Backing(const void* pointer, size_t bytes, int device) {
  const std::lock_guard lock(mutex);
  const Range* range = Containing(allocations, pointer, bytes);
  if (range != nullptr && range->device == device) {
    return backing_space + (static_cast<const char*>(pointer) - device_space);
  }
  Violation("device work used memory that is freed, out of bounds or another device's");
  return nullptr;
}

void BeginMemory() {
  madvise(backing_space, handed_out, MADV_DONTNEED);
  handed_out = 0;
  counts = {};
  allocations.clear();
  pinned.clear();
  std::ranges::fill(device_bytes, 0);
}

void EndMemory(Report& report) {
  if (!allocations.empty()) Violation("device memory has leaked");
  if (!pinned.empty()) Violation("memory was left pinned");
  report = counts;
}

}  // namespace offloadd::sim

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  const std::lock_guard lock(mutex);
  if (bytes > kSpace / 8) return sim::Fail(cudaErrorMemoryAllocation);
  const int device = sim::CurrentDevice();
  *pointer = device_space + handed_out;
  memset(backing_space + handed_out, 0xFF, bytes);  // NaN in every dtype.
  allocations[device_space + handed_out] = {bytes, device};
  handed_out += (bytes / 4096 + 2) * 4096;
  device_bytes[device] += static_cast<int64_t>(bytes);
  counts.peak_device_bytes[device] =
      std::max(counts.peak_device_bytes[device], device_bytes[device]);
  return cudaSuccess;
}

// Stricter than the real one, which first waits for the device, with no deadline.
cudaError_t cudaFree(void* pointer) {
  const std::lock_guard lock(mutex);
  const auto node = allocations.extract(static_cast<char*>(pointer));
  if (node.empty()) return sim::Fail(cudaErrorInvalidValue);
  device_bytes[node.mapped().device] -= static_cast<int64_t>(node.mapped().bytes);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const std::lock_guard lock(mutex);
  const Range* range = Containing(allocations, pointer, 1);
  *attributes = {.type = range == nullptr ? cudaMemoryTypeUnregistered : cudaMemoryTypeDevice,
                 .device = range == nullptr ? -1 : range->device};
  return cudaSuccess;
}

// The library asks for portable pinning, and the tests' trainer does not.
cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned flags) {
  const std::lock_guard lock(mutex);
  const auto* start = static_cast<const char*>(pointer);
  const auto next = pinned.lower_bound(start);
  if (bytes == 0 || Containing(pinned, start, 1) != nullptr ||
      (next != pinned.end() && next->first < start + bytes)) {
    sim::Violation("an empty range was pinned, or one that is pinned already");
    return sim::Fail(cudaErrorHostMemoryAlreadyRegistered);
  }
  if (flags == cudaHostRegisterPortable) {
    if ((reinterpret_cast<uintptr_t>(start) | bytes) % getpagesize() != 0)
      sim::Violation("part of a page was pinned");
    if (static_cast<int64_t>(bytes) > sim::CurrentSettings().pinnable_bytes)
      return sim::Fail(cudaErrorMemoryAllocation);
    counts.pinned_sizes.push_back(static_cast<int64_t>(bytes));
  }
  pinned[start] = {bytes, sim::CurrentDevice()};
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  const std::lock_guard lock(mutex);
  const auto node = pinned.extract(static_cast<char*>(pointer));
  if (node.empty()) return sim::Fail(cudaErrorHostMemoryNotRegistered);
  if (node.mapped().copies > 0) sim::Violation("memory was unpinned under a copy");
  char* page = static_cast<char*>(pointer) - reinterpret_cast<uintptr_t>(pointer) % getpagesize();
  if (msync(page, 1, MS_ASYNC) != 0) sim::Violation("memory was unmapped while it was pinned");
  return cudaSuccess;
}

// A pageable copy may block the host or may not. This one does not, and is counted if it could.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  sim::CheckStream(stream, sim::CurrentDevice());
  if (bytes == 0) return cudaSuccess;
  const void* host = sim::IsDevicePointer(to) ? from : to;
  if (!sim::IsDevicePointer(host) && !CountCopy(host, bytes, 1) && !sim::IsIdle(stream)) {
    const std::lock_guard lock(mutex);
    ++counts.blocking_copies;
  }
  sim::Enqueue(stream, [=] {
    char* target = Reach(to, bytes);
    const char* source = Reach(from, bytes);
    if (target != nullptr && source != nullptr) memcpy(target, source, bytes);
    CountCopy(host, bytes, -1);
  });
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  sim::CheckStream(stream, sim::CurrentDevice());
  sim::Enqueue(stream, [=] {
    if (char* target = sim::Backing(to, bytes, sim::CurrentDevice())) memset(target, value, bytes);
  });
  return cudaSuccess;
}
