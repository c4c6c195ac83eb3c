load("@cuda//:defs.bzl", "REQUIRES_NCCL")

cc_test(
    name = "gpu_test",
    srcs = ["gpu_test.cc"],
    target_compatible_with = REQUIRES_NCCL,
    deps = [
        "//client:offload",
        "//tests:scenario",
        "//tests:test_daemon",
        "@cuda//:cudart",
        "@cuda//:nccl",
        "@sys//:gtest",
    ],
)
