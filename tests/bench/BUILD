load("@cuda//:defs.bzl", "REQUIRES_CUDA")

package(default_testonly = True)

cc_library(
    name = "common",
    hdrs = [
        "bare_shard.h",
        "common.h",
    ],
    deps = [
        "//client/capi",
        "//tests:test_daemon",
    ],
)

[cc_binary(
    name = name,
    srcs = [name + ".cc"],
    deps = [
        ":common",
        "//client/device:no_cuda",
    ],
) for name in (
    "nvme",
    "transport",
    "update",
)]

cc_binary(
    name = "fixed_cost",
    srcs = [
        "common.h",
        "fixed_cost.cc",
    ],
    data = ["//server:offloadd"],
    deps = [
        "//base",
        "//client:offload",
        "//kernels:dtype",
    ],
)

cc_binary(
    name = "stall",
    srcs = ["stall.cc"],
    deps = [
        ":common",
        "//tests/sim:paced_device",
    ],
)

cc_binary(
    name = "stall_cuda",
    srcs = ["stall.cc"],
    local_defines = ["WITH_CUDA"],
    target_compatible_with = REQUIRES_CUDA,
    deps = [
        ":common",
        "//client/device:cuda_device",
        "//kernels:move_cuda",
    ],
)
