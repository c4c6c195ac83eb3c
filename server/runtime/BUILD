# What all jobs share: threads, the memory budget and the descriptor store.

load("//bazel:rules.bzl", "cc_unit")

package(default_visibility = [
    "//server:__subpackages__",
    "//tests:__subpackages__",
])

cc_unit(
    name = "runtime",
    srcs = [
        "budget.cc",
        "descriptor_store.cc",
        "idle_work.cc",
        "pool.cc",
        "process_limits.cc",
        "resources.cc",
    ],
    hdrs = [
        "budget.h",
        "caller.h",
        "daemon_options.h",
        "descriptor_store.h",
        "idle_work.h",
        "pool.h",
        "process_limits.h",
        "resources.h",
    ],
    deps = [
        "//base:fixed_threads",
        "//base:socket",
        "//proto:checks",
        "//storage/state",
        "@sys//:tbb",
    ],
)

cc_test(
    name = "runtime_test",
    srcs = ["resources_test.cc"],
    deps = [
        ":runtime",
        "@sys//:gtest_main",
    ],
)
