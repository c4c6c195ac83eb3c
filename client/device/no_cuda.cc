#include "client/device/device.h"

namespace offloadd {

StatusOr<std::unique_ptr<Device>> NewCudaDevice(int /*index*/, bool /*pins*/) {
  return Invalid("this liboffload was built without CUDA: build it again with OFFLOADD_CUDA=1");
}

}  // namespace offloadd
