load("@cuda//:defs.bzl", "REQUIRES_CUDA")

package(
    default_testonly = True,
    default_visibility = ["//tests:__subpackages__"],
)

cc_library(
    name = "test_daemon",
    hdrs = ["test_daemon.h"],
    visibility = [
        "//client/job:__pkg__",
        "//tests:__subpackages__",
    ],
    deps = ["//server:daemon"],
)

cc_library(
    name = "scenario",
    srcs = ["scenario.cc"],
    hdrs = ["scenario.h"],
    target_compatible_with = REQUIRES_CUDA,
    deps = [
        "//client/include",
        "//kernels:move",
        "//kernels:simd",
        "@cuda//:headers",
    ],
)

cc_test(
    name = "c_api_test",
    srcs = [
        "c_api_test.cc",
        "first_release.c",
    ],
    deps = [
        ":test_daemon",
        "//client/capi",
        "//client/device:no_cuda",
        "//client/include",
        "@sys//:gtest_main",
    ],
)

cc_library(
    name = "mutate",
    hdrs = ["mutate.h"],
)

cc_test(
    name = "checkpoint_fuzz_test",
    srcs = ["checkpoint_fuzz_test.cc"],
    data = glob(["python/data/checkpoint_v1/**"]),
    deps = [
        ":mutate",
        "//storage/checkpoint",
        "@sys//:gtest_main",
    ],
)

cc_test(
    name = "session_fuzz_test",
    srcs = ["session_fuzz_test.cc"],
    deps = [
        ":mutate",
        "//server/rpc:session",
        "//server/rpc:test_requests",
        "@sys//:gtest_main",
    ],
)

cc_test(
    name = "sharing_test",
    srcs = ["sharing_test.cc"],
    tags = ["no-sandbox"],  # The sandbox has only one user.
    deps = [
        ":test_daemon",
        "//proto:offloadd_grpc",
        "//proto:session_grpc",
        "@sys//:gtest_main",
    ],
)

cc_test(
    name = "cuda_driver_test",
    srcs = ["cuda_driver_test.cc"],
    deps = [
        "//client/device:cuda_driver",
        "@sys//:gtest_main",
    ],
)

cc_test(
    name = "schema_test",
    srcs = ["schema_test.cc"],
    deps = [
        "//base:fixed_threads",
        "//client/include",
        "//proto:merge",
        "//storage/checkpoint",
        "//storage/state",
        "@sys//:gtest_main",
    ],
)
