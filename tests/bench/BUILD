package(default_testonly = True)

cc_library(
    name = "common",
    hdrs = [
        "bare_shard.h",
        "common.h",
        "recorded_finetune.h",
    ],
    deps = [
        "//client/capi",
        "//tests:test_daemon",
    ],
)

[cc_binary(
    name = name,
    srcs = [name + ".cc"],
    deps = [
        ":common",
        "//client/device:no_cuda",
    ],
) for name in (
    "mesh_update",
    "nvme",
    "transport",
    "update",
)]

cc_binary(
    name = "fixed_cost",
    srcs = [
        "common.h",
        "fixed_cost.cc",
    ],
    data = ["//server:offloadd"],
    deps = [
        "//base",
        "//client:offload",
        "//kernels:dtype",
    ],
)

cc_binary(
    name = "busy",
    srcs = ["busy.cc"],
    deps = [
        ":common",
        "//tests/sim:paced_device",
    ],
)
