cc_binary(
    name = "offloadctl",
    srcs = [
        "main.cc",
        "report.cc",
        "report.h",
        "table.h",
    ],
    linkopts = ["-Wl,--gc-sections"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//client:channel",
        "//proto:offloadd_grpc",
        "//proto:socket",
        "@sys//:json",
    ],
)
