package(default_visibility = ["//tests:__subpackages__"])

cc_library(
    name = "resources",
    srcs = [
        "budget.cc",
        "host.cc",
        "pool.cc",
    ],
    hdrs = [
        "budget.h",
        "host.h",
        "pool.h",
    ],
    deps = [
        "//proto:base",
        "@sys//:tbb",
    ],
)

cc_library(
    name = "session",
    srcs = [
        "extent.cc",
        "session.cc",
        "shard.cc",
        "shard_step.cc",
    ],
    hdrs = [
        "extent.h",
        "journal.h",
        "records.h",
        "session.h",
        "shard.h",
    ],
    deps = [
        ":resources",
        "//kernels:move",
        "//kernels:simd",
        "//proto:checks",
        "//storage:store",
    ],
)

cc_library(
    name = "daemon",
    srcs = [
        "daemon.cc",
        "grpc_server.cc",
        "grpc_server.h",
        "inspection.cc",
        "inspection.h",
        "socket_server.cc",
        "socket_server.h",
    ],
    hdrs = ["daemon.h"],
    deps = [
        ":session",
        "//proto:offloadd_grpc",
        "//proto:session_grpc",
        "//proto:socket",
    ],
)

cc_binary(
    name = "offloadd",
    srcs = ["main.cc"],
    # The Python package carries libtbb and libhwy beside the daemon.
    linkopts = [
        "-Wl,-rpath,$$ORIGIN",
        "-Wl,--gc-sections",
    ],
    visibility = ["//visibility:public"],
    deps = [":daemon"],
)

cc_test(
    name = "server_test",
    srcs = [
        "resources_test.cc",
        "session_test.cc",
    ],
    deps = [
        ":session",
        "@sys//:gtest_main",
    ],
)
