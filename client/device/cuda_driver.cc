#include "client/device/cuda_driver.h"

#include <dlfcn.h>

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace offloadd {
namespace {

// From cuda.h, which a build without CUDA lacks.
constexpr int kStubLibrary = 34, kNoDevice = 100, kNotFound = 500;
constexpr int kCapabilityMajor = 75, kCapabilityMinor = 76;

template <typename... Arguments>
int CallDriver(void* library, const char* name, Arguments... arguments) {
  const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name));
  return function == nullptr ? kNotFound : function(arguments...);
}

std::string Capability(int architecture) {
  return absl::StrCat(architecture / 10, ".", architecture % 10);
}

}  // namespace

std::string CudaRelease(int version) {
  return absl::StrCat(version / 1000, ".", version % 1000 / 10);
}

CudaBuild ThisCudaBuild() { return {BUILT_CUDA_VERSION, {BUILT_ARCHITECTURES}}; }

std::optional<CudaDriver> ReadCudaDriver(bool load) {
  // It is never closed, since the driver starts threads.
  void* library = dlopen("libcuda.so.1", RTLD_LAZY | (load ? 0 : RTLD_NOLOAD));
  CudaDriver driver;
  if (library == nullptr || CallDriver(library, "cuDriverGetVersion", &driver.version) != 0)
    return std::nullopt;
  const int started = CallDriver(library, "cuInit", 0U);
  if (started == kStubLibrary) return std::nullopt;
  if (started == kNoDevice) return driver;
  int count = 0;
  driver.error = started != 0 ? started : CallDriver(library, "cuDeviceGetCount", &count);
  for (int index = 0; index < count; ++index) {
    int device = 0, major = 0, minor = 0;
    char name[256] = {};
    for (const int error :
         {CallDriver(library, "cuDeviceGet", &device, index),
          CallDriver(library, "cuDeviceGetName", name, int{sizeof name} - 1, device),
          CallDriver(library, "cuDeviceGetAttribute", &major, kCapabilityMajor, device),
          CallDriver(library, "cuDeviceGetAttribute", &minor, kCapabilityMinor, device)}) {
      if (error != 0) return CudaDriver{driver.version, error, {}};
    }
    driver.gpus.push_back({name, 10 * major + minor});
  }
  return driver;
}

std::string CudaMismatch(const CudaBuild& build, const CudaDriver& driver, int index) {
  const std::string built = "this liboffload was built with CUDA " + CudaRelease(build.version);
  const std::string has = ", but the NVIDIA driver supports CUDA " + CudaRelease(driver.version);
  const bool after_12 = build.version >= 13000;
  const std::string rebuild = "build it with OFFLOADD_CUDA=1, which takes CUDA 12";
  // Code runs on every driver of its major version, and on later ones.
  if (driver.version / 1000 < build.version / 1000) {
    return absl::StrCat(built, has, ": install driver ", after_12 ? 580 : 525, " or later",
                        after_12 && driver.version >= 12000 ? ", or " + rebuild : "");
  }
  if (index < 0 || index >= std::ssize(driver.gpus) || build.architectures.empty()) return "";
  const CudaDriver::Gpu& gpu = driver.gpus[index];
  const auto runs = [&](int code) {
    return code / 10 == gpu.architecture / 10 && code <= gpu.architecture;
  };
  if (std::ranges::any_of(build.architectures, runs)) return "";
  const std::string lacks =
      absl::StrCat(built, " and has no code for GPU ", index, " (", gpu.name,
                   ", compute capability ", Capability(gpu.architecture), ")");
  if (gpu.architecture > build.architectures.back()) {
    // A driver compiles only PTX that is no newer than itself.
    return driver.version >= build.version ? "" : absl::StrCat(lacks, has, ": upgrade the driver");
  }
  if (gpu.architecture < 70) return lacks + ": offloadd needs 7.0 or later";
  if (gpu.architecture < build.architectures.front()) return absl::StrCat(lacks, ": ", rebuild);
  return lacks + ": add it to the architectures in bazel/system.bzl, and build again";
}

}  // namespace offloadd
