load("@cuda//:defs.bzl", "REQUIRES_CUDA")

package(
    default_testonly = True,
    default_visibility = ["//tests:__subpackages__"],
)

cc_library(
    name = "test_daemon",
    hdrs = ["test_daemon.h"],
    deps = ["//server:daemon"],
)

cc_library(
    name = "scenario",
    srcs = ["scenario.cc"],
    hdrs = ["scenario.h"],
    target_compatible_with = REQUIRES_CUDA,
    deps = [
        "//client:headers",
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
        "//client:headers",
        "//client:no_cuda",
        "//client:pipeline",
        "@sys//:gtest_main",
    ],
)
