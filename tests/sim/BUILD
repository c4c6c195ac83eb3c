load("@cuda//:defs.bzl", "REQUIRES_NCCL")

cc_library(
    name = "simulation",
    testonly = True,
    srcs = [
        "kernels.cc",
        "memory.cc",
        "nccl.cc",
        "sabotage.cc",
        "streams.cc",
    ],
    hdrs = [
        "sabotage.h",
        "simulation.h",
    ],
    copts = ["-fno-strict-aliasing"],
    linkopts = ["-Wl,--export-dynamic-symbol=nccl*"],
    target_compatible_with = REQUIRES_NCCL,
    textual_hdrs = [
        "//client/device:cuda_device.cc",
        "//kernels:move_cuda.cu",
    ],
    deps = [
        "//client/device",
        "//client/device:cuda_driver",
        "//kernels:move_cuda_header",
    ],
    alwayslink = True,
)

cc_test(
    name = "pipeline_test",
    timeout = "long",
    srcs = ["pipeline_test.cc"],
    shard_count = 2,
    deps = [
        ":simulation",
        "//client/capi",
        "//tests:scenario",
        "//tests:test_daemon",
        "@sys//:gtest_main",
    ],
)

cc_test(
    name = "storage_test",
    srcs = [
        "faulty_files.cc",
        "faulty_files.h",
        "storage_test.cc",
    ],
    deps = [
        "//client/capi",
        "//client/device:no_cuda",
        "//tests:test_daemon",
        "@sys//:gtest_main",
    ],
)

cc_library(
    name = "paced_device",
    srcs = ["paced_device.cc"],
    hdrs = ["paced_device.h"],
    visibility = ["//tests/bench:__pkg__"],
    deps = ["//client/device"],
    alwayslink = True,
)
