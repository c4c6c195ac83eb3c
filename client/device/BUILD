# Memory, streams and copies, on the host or on a CUDA device.

load("@cuda//:defs.bzl", "ARCHITECTURES", "CUDA_VERSION", "REQUIRES_CUDA")

package(default_visibility = [
    "//client:__subpackages__",
    "//tests:__subpackages__",
])

exports_files(["cuda_device.cc"])

cc_library(
    name = "device",
    srcs = ["host_device.cc"],
    hdrs = ["device.h"],
    deps = [
        "//base",
        "//kernels:move",
    ],
)

cc_library(
    name = "cuda_driver",
    srcs = ["cuda_driver.cc"],
    hdrs = ["cuda_driver.h"],
    linkopts = ["-ldl"],
    local_defines = [
        "BUILT_CUDA_VERSION=%d" % CUDA_VERSION,
        "BUILT_ARCHITECTURES=" + ",".join([str(a) for a in ARCHITECTURES]),
    ],
    deps = ["@sys//:absl"],
)

cc_library(
    name = "cuda_device",
    srcs = ["cuda_device.cc"],
    target_compatible_with = REQUIRES_CUDA,
    deps = [
        ":cuda_driver",
        ":device",
        "//kernels:move_cuda_header",
    ],
    alwayslink = True,
)

cc_library(
    name = "no_cuda",
    srcs = ["no_cuda.cc"],
    deps = [":device"],
    alwayslink = True,
)
