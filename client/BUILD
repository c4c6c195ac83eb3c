load("@cuda//:defs.bzl", "ARCHITECTURES", "CUDA_VERSION", "HAVE_CUDA", "REQUIRES_CUDA")
load("//bazel:rules.bzl", "cc_unit")

package(default_visibility = ["//tests:__subpackages__"])

exports_files([
    "device/cuda_device.cc",
    "offload.h",
    "offload_cpp.h",
])

cc_library(
    name = "headers",
    hdrs = [
        "offload.h",
        "offload_cpp.h",
    ],
    strip_include_prefix = ".",
)

cc_library(
    name = "device",
    srcs = ["device/host_device.cc"],
    hdrs = ["device/device.h"],
    deps = [
        "//kernels:move",
        "//proto:base",
    ],
)

cc_library(
    name = "cuda_driver",
    srcs = ["device/cuda_driver.cc"],
    hdrs = ["device/cuda_driver.h"],
    linkopts = ["-ldl"],
    local_defines = [
        "BUILT_CUDA_VERSION=%d" % CUDA_VERSION,
        "BUILT_ARCHITECTURES=" + ",".join([str(a) for a in ARCHITECTURES]),
    ],
    visibility = [
        "//client/ctl:__pkg__",
        "//tests:__subpackages__",
    ],
    deps = ["@sys//:absl"],
)

cc_library(
    name = "cuda_device",
    srcs = ["device/cuda_device.cc"],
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
    srcs = ["device/no_cuda.cc"],
    visibility = [
        "//client/ctl:__pkg__",
        "//tests:__subpackages__",
    ],
    deps = [":device"],
    alwayslink = True,
)

cc_library(
    name = "patience",
    hdrs = ["transport/patience.h"],
    deps = ["//proto:base"],
)

cc_unit(
    name = "collective",
    srcs = [
        "collective/callbacks.cc",
        "collective/nccl.cc",
    ],
    hdrs = ["collective/collective.h"],
    deps = [
        ":device",
        ":headers",
        ":patience",
    ],
)

cc_unit(
    name = "channel",
    srcs = [
        "transport/address.cc",
        "transport/channel.cc",
        "transport/start_daemon.cc",
    ],
    hdrs = [
        "transport/address.h",
        "transport/channel.h",
    ],
    visibility = ["//client/ctl:__pkg__"],
    deps = [
        "//proto:base",
        "@sys//:grpc",
    ],
)

cc_unit(
    name = "line",
    srcs = [
        "transport/connection.h",
        "transport/grpc_connection.cc",
        "transport/line.cc",
        "transport/shard_reader.cc",
        "transport/socket_connection.cc",
    ],
    hdrs = [
        "transport/line.h",
        "transport/shard_reader.h",
    ],
    visibility = [
        "//client/ctl:__pkg__",
        "//tests:__subpackages__",
    ],
    deps = [
        ":channel",
        ":patience",
        "//proto:checks",
        "//proto:session_grpc",
        "//proto:socket",
    ],
)

cc_unit(
    name = "transport",
    srcs = [
        "transport/local_transport.cc",
        "transport/remote_transport.cc",
        "transport/transport.cc",
    ],
    hdrs = ["transport/transport.h"],
    deps = [
        ":device",
        ":line",
    ],
)

# The C API, less a CUDA device.
cc_unit(
    name = "pipeline",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(
        ["*.h"],
        exclude = ["offload*.h"],
    ),
    visibility = [
        "//client/ctl:__pkg__",
        "//tests:__subpackages__",
    ],
    deps = [
        ":collective",
        ":transport",
        "//storage:checkpoint",
    ],
    alwayslink = True,
)

cc_binary(
    name = "liboffload.so",
    additional_linker_inputs = ["offload.lds"],
    linkopts = [
        "-Wl,--version-script=$(location offload.lds)",
        "-Wl,-soname,liboffload.so",
        "-Wl,-z,defs,-z,nodelete,--gc-sections",
    ],
    linkshared = True,
    deps = [":pipeline"] + ([
        ":cuda_device",
        "//kernels:move_cuda",
    ] if HAVE_CUDA else [":no_cuda"]),
)

# What a trainer depends on.
cc_library(
    name = "offload",
    srcs = [":liboffload.so"],
    visibility = ["//visibility:public"],
    deps = [":headers"],
)
