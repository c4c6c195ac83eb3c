# The daemon as a program: its flags, its start and its end.

load("//bazel:rules.bzl", "cc_unit")

package(default_visibility = ["//tests:__subpackages__"])

cc_library(
    name = "daemon",
    srcs = ["daemon.cc"],
    hdrs = ["daemon.h"],
    deps = ["//server/rpc"],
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
    deps = [
        ":daemon",
        "//base:flags",
    ],
)
