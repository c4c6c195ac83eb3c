load("@cuda//:defs.bzl", "REQUIRES_NCCL")
load("//bazel:rules.bzl", "cuda_library")

package(default_visibility = ["//tests:__subpackages__"])

cc_binary(
    name = "train_cpu",
    srcs = ["train_cpu.cc"],
    data = ["//server:offloadd"],
    deps = ["//client:offload"],
)

cuda_library(
    name = "train_cuda_main",
    src = "train_cuda.cu",
    hdrs = [
        "//client/include:offload.h",
        "//client/include:offload_cpp.h",
    ],
    nccl = True,
    target_compatible_with = REQUIRES_NCCL,
    alwayslink = True,
)

cc_binary(
    name = "train_cuda",
    data = ["//server:offloadd"],
    deps = [
        ":train_cuda_main",
        "//client:offload",
        "@cuda//:nccl",
    ],
)
