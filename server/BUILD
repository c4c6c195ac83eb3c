load("//bazel:rules.bzl", "cc_unit")

package(default_visibility = ["//tests:__subpackages__"])

cc_unit(
    name = "resources",
    srcs = [
        "budget.cc",
        "host.cc",
        "pool.cc",
        "resources.cc",
        "vault.cc",
    ],
    hdrs = [
        "budget.h",
        "host.h",
        "pool.h",
        "resources.h",
        "vault.h",
    ],
    deps = [
        "//proto:socket",
        "//storage:store",
        "@sys//:tbb",
    ],
)

cc_unit(
    name = "session",
    srcs = [
        "array.cc",
        "extent.cc",
        "leases.cc",
        "reader.cc",
        "registry.cc",
        "session.cc",
        "shard.cc",
        "shard_state.cc",
        "shard_step.cc",
        "sweep.cc",
        "tenancy.cc",
    ],
    hdrs = [
        "array.h",
        "caller.h",
        "extent.h",
        "journal.h",
        "layout.h",
        "leases.h",
        "reader.h",
        "records.h",
        "registry.h",
        "session.h",
        "shard.h",
        "sweep.h",
        "tenancy.h",
    ],
    deps = [
        ":resources",
        "//kernels:move",
        "//kernels:simd",
        "//proto:checks",
    ],
)

cc_unit(
    name = "daemon",
    srcs = [
        "acceptor.h",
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

cc_unit(
    name = "server_test",
    srcs = [
        "resources_test.cc",
        "session_test.cc",
    ],
    kind = "cc_test",
    deps = [
        ":session",
        "@sys//:gtest_main",
    ],
)
