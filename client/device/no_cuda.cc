#include "client/device/device.h"

namespace offloadd {

StatusOr<std::unique_ptr<Device>> NewCudaDevice(int /*index*/) {
  return Invalid(
      "this liboffload was built where there was no CUDA toolkit: install one, point CUDA_HOME at "
      "it, and build again");
}

}  // namespace offloadd
