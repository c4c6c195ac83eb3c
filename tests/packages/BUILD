# The tests build it against the installed library. This target is for the linters.
cc_binary(
    name = "trainer",
    testonly = True,
    srcs = ["trainer.cc"],
    deps = ["//client:offload"],
)
