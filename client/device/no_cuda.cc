#include "client/device/device.h"

namespace offloadd {

StatusOr<std::unique_ptr<Device>> NewCudaDevice(int /*index*/, bool /*pins*/) {
  return Invalid(
      "this liboffload was built on a machine with no GPU and no CUDA toolkit: build it again "
      "here, or with OFFLOADD_CUDA=1");
}

}  // namespace offloadd
