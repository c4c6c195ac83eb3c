# The client library, liboffload.

load("@cuda//:defs.bzl", "HAVE_CUDA")

package(default_visibility = ["//tests:__subpackages__"])

cc_binary(
    name = "liboffload.so",
    additional_linker_inputs = ["//client/capi:offload.lds"],
    linkopts = [
        "-Wl,--version-script=$(location //client/capi:offload.lds)",
        "-Wl,-soname,liboffload.so",
        "-Wl,-z,defs,-z,nodelete,--gc-sections",
    ],
    linkshared = True,
    deps = ["//client/capi"] + ([
        "//client/device:cuda_device",
        "//kernels:move_cuda",
    ] if HAVE_CUDA else ["//client/device:no_cuda"]),
)

# What a trainer depends on.
cc_library(
    name = "offload",
    srcs = [":liboffload.so"],
    visibility = ["//visibility:public"],
    deps = ["//client/include"],
)
