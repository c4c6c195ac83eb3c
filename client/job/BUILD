# One optimizer as its trainer sees it: stepping, resuming, saving and loading.

load("//bazel:rules.bzl", "cc_unit")

package(default_visibility = [
    "//client/capi:__pkg__",
    "//tests:__subpackages__",
])

cc_unit(
    name = "job",
    srcs = [
        "average_view.cc",
        "background_save.cc",
        "checkpoint_source.cc",
        "device_memory.cc",
        "edit_tracker.cc",
        "job.cc",
        "live_state.cc",
        "loader.cc",
        "resumer.cc",
        "saver.cc",
        "shard_connector.cc",
        "state_access.cc",
        "step_guess.cc",
        "stepper.cc",
        "tensor_pairing.cc",
        "tensor_table.cc",
        "write_batch.cc",
    ],
    hdrs = [
        "average_view.h",
        "background_save.h",
        "checkpoint_source.h",
        "device_memory.h",
        "edit_tracker.h",
        "job.h",
        "live_state.h",
        "loader.h",
        "options.h",
        "resumer.h",
        "saver.h",
        "shard_connector.h",
        "state_access.h",
        "step_guess.h",
        "stepper.h",
        "tensor_pairing.h",
        "tensor_table.h",
        "write_batch.h",
    ],
    deps = [
        "//client/pipeline",
        "//storage/checkpoint",
    ],
)

cc_unit(
    name = "job_test",
    srcs = [
        "device_memory_test.cc",
        "edit_tracker_test.cc",
        "live_state_test.cc",
        "loader_test.cc",
        "resumer_test.cc",
        "saver_test.cc",
        "shard_connector_test.cc",
        "state_access_test.cc",
        "stepper_test.cc",
        "tensor_table_test.cc",
        "test_job.h",
    ],
    kind = "cc_test",
    deps = [
        ":job",
        "//client/consensus:test_ranks",
        "//tests:test_daemon",
        "@sys//:gtest_main",
    ],
)
