// The runtime is linked statically and finds the driver at first use, so the library also loads
// where there is none.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <atomic>

#include "base/log.h"
#include "base/numa.h"
#include "base/text.h"
#include "client/device/cuda_driver.h"
#include "client/device/device.h"
#include "kernels/move_cuda.h"

namespace offloadd {
namespace {

Status Check(cudaError_t error, std::string_view doing) {
  if (error == cudaSuccess) return {};
  (void)cudaGetLastError();  // Or an unrelated later call would report it.
  return Error(error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                                  : absl::StatusCode::kInternal,
               "CUDA failed on ", std::string(doing), ": ", cudaGetErrorString(error));
}

bool ThreadHasContext() {
  using GetContext = int (*)(void**);
  static const auto get = [] {
    void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<GetContext>(driver == nullptr ? nullptr
                                                          : dlsym(driver, "cuCtxGetCurrent"));
  }();
  void* context = nullptr;
  return get == nullptr || get(&context) != 0 || context != nullptr;
}

// The current device belongs to the thread, and the caller's choice must outlast our calls. A
// thread that never chose reads as device 0, and going "back" there would create a context on that
// GPU, which costs it hundreds of MiB for each rank. So only a thread with a context is put back.
class OnDevice {
 public:
  explicit OnDevice(int index) {
    int current = index;
    if (cudaGetDevice(&current) != cudaSuccess || current == index) return;
    if (current != 0 || ThreadHasContext()) previous_ = current;
    (void)cudaSetDevice(index);
  }
  ~OnDevice() {
    if (previous_ >= 0) (void)cudaSetDevice(previous_);
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;

 private:
  int previous_ = -1;
};

cudaStream_t AsStream(Stream stream) { return static_cast<cudaStream_t>(stream); }
cudaEvent_t AsEvent(Event event) { return static_cast<cudaEvent_t>(event); }

class CudaDevice final : public Device {
 public:
  CudaDevice(int index, bool pins) : index_(index), pins_(pins) {}

  StatusOr<Owned> Allocate(int64_t bytes) override {
    const OnDevice on(index_);
    void* data = nullptr;
    RETURN_IF_ERROR(Check(cudaMalloc(&data, bytes), "allocating " + FormatBytes(bytes)));
    return Own(data, cudaFree);
  }

  StatusOr<Owned> NewStream() override {
    const OnDevice on(index_);
    // Our kernels are short and others wait for them, so they go ahead of the trainer's.
    int least = 0;
    int greatest = 0;
    RETURN_IF_ERROR(Check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "a new stream"));
    cudaStream_t stream = nullptr;
    RETURN_IF_ERROR(Check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest),
                          "a new stream"));
    return Own(stream, cudaStreamDestroy);
  }

  StatusOr<Owned> NewEvent() override {
    const OnDevice on(index_);
    cudaEvent_t event = nullptr;
    RETURN_IF_ERROR(Check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "a new event"));
    return Own(event, cudaEventDestroy);
  }

  Owned Pin(void* host, int64_t bytes) override {
    if (!pins_) return {};
    const OnDevice on(index_);
    const Status status = Check(cudaHostRegister(host, bytes, cudaHostRegisterPortable),
                                "pinning " + FormatBytes(bytes));
    if (status.ok()) return Own(host, cudaHostUnregister);
    if (!warned_.exchange(true)) {
      Log("warning: ", status.message(), ". Copies will be slower and will not overlap compute.");
    }
    return {};
  }

  Status CheckPointer(const void* pointer) override {
    const OnDevice on(index_);
    cudaPointerAttributes where = {};
    RETURN_IF_ERROR(Check(cudaPointerGetAttributes(&where, pointer), "looking up a pointer"));
    if (where.type == cudaMemoryTypeManaged ||
        (where.type == cudaMemoryTypeDevice && where.device == index_)) {
      return {};
    }
    return Invalid("is not in the memory of CUDA device ", index_);
  }

  std::optional<int> NearestNode() override {
    char bus_id[32] = {};
    if (!Check(cudaDeviceGetPCIBusId(bus_id, sizeof bus_id, index_), "").ok()) return std::nullopt;
    return NodeOfPciDevice("", bus_id);
  }

  Status Copy(void* to, const void* from, int64_t bytes, Stream stream) override {
    const OnDevice on(index_);
    return Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, AsStream(stream)), "a copy");
  }

  Status Zero(void* to, int64_t bytes, Stream stream) override {
    const OnDevice on(index_);
    return Check(cudaMemsetAsync(to, 0, bytes, AsStream(stream)), "a fill");
  }

  Status Run(std::span<const Move> moves, DType from, DType to, Stream stream) override {
    const OnDevice on(index_);
    return Check(MoveOnCuda(moves, from, to, AsStream(stream)), "a kernel launch");
  }

  Status Record(Event event, Stream stream) override {
    const OnDevice on(index_);
    return Check(cudaEventRecord(AsEvent(event), AsStream(stream)), "recording an event");
  }

  Status WaitOnStream(Stream stream, Event event, const char* what) override {
    const OnDevice on(index_);
    return Check(cudaStreamWaitEvent(AsStream(stream), AsEvent(event), 0), what);
  }

  StatusOr<bool> IsDone(Event event, const char* what) override {
    const OnDevice on(index_);
    const cudaError_t state = cudaEventQuery(AsEvent(event));
    if (state == cudaErrorNotReady) return false;
    RETURN_IF_ERROR(Check(state, what));
    return true;
  }

 private:
  template <typename T>
  Owned Own(T* handle, cudaError_t (*release)(T*)) const {
    return {handle, [index = index_, release](T* released) {
              const OnDevice on(index);
              Check(release(released), "releasing").IgnoreError();
            }};
  }

  const int index_;
  const bool pins_;
  std::atomic<bool> warned_ = false;
};

}  // namespace

StatusOr<std::unique_ptr<Device>> NewCudaDevice(int index, bool pins) {
  int count = 0;
  const Status status = Check(cudaGetDeviceCount(&count), "looking for a GPU");
  // A runtime that works has loaded the driver. One that has failed may have unloaded it again.
  if (const auto driver = ReadCudaDriver(/*load=*/!status.ok())) {
    const std::string mismatch = CudaMismatch(ThisCudaBuild(), *driver, index);
    if (!mismatch.empty()) return Invalid(mismatch);
  } else if (!status.ok()) {
    return Invalid("there is no NVIDIA driver here: libcuda.so.1 could not be loaded");
  }
  if (!status.ok()) return Invalid(status.message());
  if (index < 0 || index >= count) return Invalid("there is no CUDA device ", index, " of ", count);
  return std::make_unique<CudaDevice>(index, pins);
}

}  // namespace offloadd
