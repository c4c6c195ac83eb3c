load("//bazel:rules.bzl", "cc_unit")

cc_unit(
    name = "offloadctl",
    srcs = [
        "daemon.cc",
        "daemon.h",
        "export.cc",
        "export.h",
        "main.cc",
        "report.cc",
        "report.h",
        "table.h",
        "weights_file.cc",
        "weights_file.h",
    ],
    kind = "cc_binary",
    linkopts = ["-Wl,--gc-sections"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//client:channel",
        "//client:line",
        "//kernels:move",
        "//proto:offloadd_grpc",
        "//proto:socket",
        "//storage:checkpoint",
        "@sys//:json",
    ],
)
