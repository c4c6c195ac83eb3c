load("@cuda//:defs.bzl", "REQUIRES_CUDA")

package(default_testonly = True)

cc_library(
    name = "common",
    hdrs = [
        "bare_shard.h",
        "common.h",
    ],
    deps = [
        "//client:pipeline",
        "//tests:test_daemon",
    ],
)

[cc_binary(
    name = name,
    srcs = [name + ".cc"],
    deps = [
        ":common",
        "//client:no_cuda",
    ],
) for name in (
    "nvme",
    "overlap",
    "transport",
    "update",
)]

cc_binary(
    name = "overlap_cuda",
    srcs = ["overlap.cc"],
    local_defines = ["WITH_CUDA"],
    target_compatible_with = REQUIRES_CUDA,
    deps = [
        ":common",
        "//client:cuda_device",
        "//kernels:move_cuda",
    ],
)
