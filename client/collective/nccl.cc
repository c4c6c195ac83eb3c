// NCCL is found at run time, in the copy that made the caller's communicator. The few names used
// here are part of its stable ABI, so building needs no NCCL either.
#include <dlfcn.h>

#include <thread>

#include "client/collective/collective.h"

namespace offloadd {
namespace {

constexpr int kSuccess = 0;
constexpr int kInProgress = 7;
constexpr int kSum = 0;
constexpr int kUint8 = 1;

int NcclType(DType dtype) {
  if (dtype == DType::kFloat32) return 7;
  return dtype == DType::kFloat16 ? 6 : 9;
}

template <typename Function>
bool Find(const char* name, Function*& function) {
  void* symbol = dlsym(RTLD_DEFAULT, name);
  if (symbol == nullptr) {  // It may have been loaded with RTLD_LOCAL.
    void* library = dlopen("libnccl.so.2", RTLD_LAZY | RTLD_NOLOAD);
    if (library != nullptr) symbol = dlsym(library, name);
  }
  function = reinterpret_cast<Function*>(symbol);
  return symbol != nullptr;
}

struct Api {
  bool Load() {
    return Find("ncclCommCount", count) && Find("ncclCommUserRank", rank) &&
           Find("ncclReduceScatter", reduce_scatter) && Find("ncclAllGather", all_gather) &&
           Find("ncclCommGetAsyncError", async_error) && Find("ncclCommAbort", abort) &&
           Find("ncclGetErrorString", describe);
  }
  int (*count)(void*, int*);
  int (*rank)(void*, int*);
  int (*reduce_scatter)(const void*, void*, size_t, int, int, void*, void*);
  int (*all_gather)(const void*, void*, size_t, int, void*, void*);
  int (*async_error)(void*, int*);
  int (*abort)(void*);
  const char* (*describe)(int);
};

class Nccl final : public Collective {
 public:
  Nccl(const Api& api, void* communicator, int rank, int size, WaitLimit wait_limit)
      : Collective(rank, size), api_(api), communicator_(communicator), wait_limit_(wait_limit) {}

  // Not ncclAvg, which rounds 1/n to the data type. The daemon scales in fp32.
  Status ReduceScatter(void* buffer, int64_t part_elements, DType dtype, Stream stream) override {
    return Queued(api_.reduce_scatter(buffer, Mine(buffer, part_elements * SizeOf(dtype)),
                                      part_elements, NcclType(dtype), kSum, communicator_, stream));
  }

  Status AllGather(void* buffer, int64_t part_bytes, Stream stream) override {
    return Queued(api_.all_gather(Mine(buffer, part_bytes), buffer, part_bytes, kUint8,
                                  communicator_, stream));
  }

  Status Poll() override {
    const int state = State();
    return state == kInProgress ? Status() : Check(state);
  }

  void Abort() override {
    if (communicator_ != nullptr) api_.abort(std::exchange(communicator_, nullptr));
  }

 private:
  // NCCL works in place only with exactly this pointer.
  void* Mine(void* buffer, int64_t part_bytes) const {
    return static_cast<char*>(buffer) + rank() * part_bytes;
  }

  int State() const {
    int state = kSuccess;
    const int result =
        communicator_ == nullptr ? kSuccess : api_.async_error(communicator_, &state);
    return result == kSuccess ? state : result;
  }

  // A non-blocking communicator may not have put the work on the stream yet, and an event recorded
  // now would not cover it.
  Status Queued(int result) const {
    const Clock::time_point start = Clock::now();
    for (; result == kInProgress; result = State()) {
      if (Clock::now() - start > wait_limit_.timeout || wait_limit_.cancelled()) {
        return absl::AbortedError("NCCL timed out");
      }
      std::this_thread::yield();
    }
    return Check(result);
  }

  Status Check(int result) const {
    if (result == kSuccess) return {};
    return Error(absl::StatusCode::kAborted, "NCCL failed on rank ", rank(), ": ",
                 api_.describe(result));
  }

  const Api api_;
  void* communicator_;
  const WaitLimit wait_limit_;
};

}  // namespace

StatusOr<std::unique_ptr<Collective>> NewNccl(void* communicator, WaitLimit wait_limit) {
  Api api = {};
  if (!api.Load()) {
    return Invalid("an NCCL communicator was given, but this process has not loaded libnccl.so.2");
  }
  int rank = 0;
  int size = 0;
  int result = api.rank(communicator, &rank);
  if (result == kSuccess) result = api.count(communicator, &size);
  if (result != kSuccess)
    return Invalid("the NCCL communicator is not ready: ", api.describe(result));
  return std::make_unique<Nccl>(api, communicator, rank, size, wait_limit);
}

}  // namespace offloadd
