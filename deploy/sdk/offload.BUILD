cc_library(
    name = "offload",
    srcs = ["lib/liboffload.so"],
    hdrs = glob(["include/*.h"]),
    data = ["bin/offloadd"] + glob(["lib/offloadd/*"]),
    includes = ["include"],
    visibility = ["//visibility:public"],
)
