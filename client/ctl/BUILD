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
        "//client:channel",
        "//client:cuda_driver",
        "//client:line",
        "//client:no_cuda",
        "//client:pipeline",
        "//kernels:move",
        "//proto:merge",
        "//proto:offloadd_grpc",
        "//proto:socket",
        "//storage:checkpoint",
        "//storage:store",
        "@sys//:json",
    ],
)
