# offloadctl, which inspects and manages daemons, exports weights and plans jobs.

load("//bazel:rules.bzl", "cc_unit")

cc_unit(
    name = "offloadctl",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    # It waits for daemons and files, and compiles in half the time.
    copts = ["-O1"],
    kind = "cc_binary",
    linkopts = ["-Wl,--gc-sections"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//base:flags",
        "//base:socket",
        "//client/capi",
        "//client/device:cuda_driver",
        "//client/device:no_cuda",
        "//client/transport:channel",
        "//client/transport:session",
        "//kernels:move",
        "//proto:merge",
        "//proto:offloadd_grpc",
        "//storage/checkpoint",
        "//storage/state",
        "@sys//:json",
    ],
)
