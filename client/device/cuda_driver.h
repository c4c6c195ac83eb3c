// Whether this build's CUDA code can run on the machine's driver and GPUs. It asks the driver
// itself, because a runtime that is too new for the driver answers nothing.
#ifndef CLIENT_DEVICE_CUDA_DRIVER_H_
#define CLIENT_DEVICE_CUDA_DRIVER_H_

#include <optional>
#include <string>
#include <vector>

namespace offloadd {

// Numbers are as CUDA writes them: version 12090 is 12.9, and architecture 75 is capability 7.5.
struct CudaBuild {
  int version = 0;                 // 0 without CUDA.
  std::vector<int> architectures;  // Rising. The last also has PTX, which a driver can compile.
};

struct CudaDriver {
  struct Gpu {
    std::string name;
    int architecture = 0;
  };
  int version = 0;
  int error = 0;  // From starting it. Having no GPU is none.
  std::vector<Gpu> gpus;
};

CudaBuild ThisCudaBuild();

// Nothing if there is no driver or, without `load`, if this process has not loaded it.
std::optional<CudaDriver> ReadCudaDriver(bool load);

// Why the GPU at `index` cannot run `build`, and what to do. Empty if no reason is known.
std::string CudaMismatch(const CudaBuild& build, const CudaDriver& driver, int index);

// "12.9" for 12090.
std::string CudaRelease(int version);

}  // namespace offloadd

#endif  // CLIENT_DEVICE_CUDA_DRIVER_H_
