load("//bazel:rules.bzl", "cc_unit")

package(default_visibility = ["//tests:__subpackages__"])

cc_unit(
    name = "resources",
    srcs = [
        "budget.cc",
        "pool.cc",
        "process_limits.cc",
        "resources.cc",
        "vault.cc",
    ],
    hdrs = [
        "budget.h",
        "pool.h",
        "process_limits.h",
        "resources.h",
        "vault.h",
    ],
    deps = [
        "//proto:checks",
        "//proto:socket",
        "//storage:files",
        "//storage:store",
        "@sys//:tbb",
    ],
)

cc_unit(
    name = "session",
    srcs = [
        "array.cc",
        "extent.cc",
        "history.cc",
        "leases.cc",
        "reader.cc",
        "registry.cc",
        "session.cc",
        "shard.cc",
        "shard_figures.cc",
        "shard_load.cc",
        "shard_state.cc",
        "shard_step.cc",
        "sweep.cc",
        "tenancy.cc",
    ],
    hdrs = [
        "array.h",
        "caller.h",
        "extent.h",
        "history.h",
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
        "//kernels:census",
        "//kernels:move",
        "//kernels:simd",
        "//proto:checks",
        "//proto:offloadd",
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
        "job_snapshot.cc",
        "job_snapshot.h",
        "metrics.cc",
        "metrics.h",
        "public_service.cc",
        "public_service.h",
        "socket_server.cc",
        "socket_server.h",
        "spare_threads.h",
        "state_slice.cc",
        "state_slice.h",
        "tcp_listeners.cc",
        "tcp_listeners.h",
        "tensor_inspection.cc",
        "tensor_inspection.h",
    ],
    hdrs = ["daemon.h"],
    deps = [
        ":session",
        "//proto:health_grpc",
        "//proto:merge",
        "//proto:offloadd_grpc",
        "@sys//:grpc_reflection",
        "@sys//:prometheus",
    ],
)

cc_unit(
    name = "offloadd",
    srcs = [
        "command_line.cc",
        "command_line.h",
        "main.cc",
        "process_setup.cc",
        "process_setup.h",
    ],
    kind = "cc_binary",
    # Packages carry its shared libraries. The old kind of path also serves their dependencies.
    linkopts = [
        "-Wl,--disable-new-dtags,-rpath,$$ORIGIN:$$ORIGIN/../lib/offloadd",
        "-Wl,--gc-sections",
    ],
    visibility = ["//visibility:public"],
    deps = [":daemon"],
)

cc_library(
    name = "test_requests",
    hdrs = ["test_requests.h"],
    deps = ["//proto:session"],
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
        ":test_requests",
        "@sys//:gtest_main",
    ],
)
