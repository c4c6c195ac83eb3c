"""Macros for generated code and CUDA."""

load("@cuda//:defs.bzl", "ARCHITECTURES", "NVCC", "REQUIRES_CUDA")

def proto_cc_library(name, src, has_service = True, **kwargs):
    """The messages of `src` as `name`, and its services as `name`_grpc.

    Args:
      name: the target's name.
      src: a .proto file that imports no other.
      has_service: if false, there is no `name`_grpc.
      **kwargs: passed to both cc_library rules.
    """
    stem = src[:-len(".proto")]
    outs = [stem + ".pb.h", stem + ".pb.cc"]
    tools = ["@sys//:protoc"]
    cmd = "$(location @sys//:protoc) -I. --cpp_out=$(GENDIR)"
    if has_service:
        outs += [stem + ".grpc.pb.h", stem + ".grpc.pb.cc"]
        tools.append("@sys//:grpc_cpp_plugin")
        cmd += " --grpc_out=$(GENDIR) --plugin=protoc-gen-grpc=$(location @sys//:grpc_cpp_plugin)"
    native.genrule(
        name = name + "_gen",
        srcs = [src],
        outs = outs,
        tools = tools,
        cmd = cmd + " $<",
        tags = ["generated"],
    )
    native.cc_library(
        name = name,
        srcs = [stem + ".pb.cc"],
        hdrs = [stem + ".pb.h"],
        copts = ["-w"],
        deps = ["@sys//:protobuf"],
        **kwargs
    )
    if not has_service:
        return
    native.cc_library(
        name = name + "_grpc",
        srcs = [stem + ".grpc.pb.cc"],
        hdrs = [stem + ".grpc.pb.h"],
        copts = ["-w"],
        deps = [name, "@sys//:grpc"],
        **kwargs
    )

def cuda_library(name, src, hdrs = [], deps = [], nccl = False, **kwargs):
    """One .cu file, compiled for each architecture that the toolkit knows.

    Args:
      name: the target's name.
      src: the .cu file.
      hdrs: every project header that it includes; nothing scans for them.
      deps: libraries to link.
      nccl: whether it includes nccl.h.
      **kwargs: passed to cc_library.
    """
    codes = ["-gencode=arch=compute_%d,code=sm_%d" % (a, a) for a in ARCHITECTURES]
    codes += ["-gencode=arch=compute_%d,code=compute_%d" % (a, a) for a in ARCHITECTURES[-1:]]
    native.genrule(
        name = name + "_nvcc",
        srcs = [src] + hdrs + (["@cuda//:nccl_files"] if nccl else []),
        outs = [name + ".pic.o"],
        cmd = "%s -c -O3 -std=c++20 -I. -Iexternal/cuda/nccl -Xcompiler=-fPIC " % NVCC +
              "-Wno-deprecated-gpu-targets %s $(location %s) -o $@" % (" ".join(codes), src),
        target_compatible_with = kwargs.get("target_compatible_with", REQUIRES_CUDA),
    )
    native.cc_library(
        name = name,
        srcs = [name + ".pic.o"],
        linkstatic = True,
        deps = deps + ["@cuda//:cudart"],
        **kwargs
    )

def cc_unit(name, srcs, kind = "cc_library", **kwargs):
    """A library or binary whose sources compile as one, which reads the large headers only once.

    That takes under half the time. The price is that the files' private names must differ. Each
    file must also compile alone, which `./run lint --alone` checks.

    Args:
      name: the target's name.
      srcs: its sources and private headers.
      kind: the name of a C++ rule.
      **kwargs: passed to that rule.
    """
    parts = [src for src in srcs if src.endswith(".cc")]
    lines = ["'#include \"%s/%s\"'" % (native.package_name(), part) for part in parts]
    native.genrule(
        name = name + "_unit",
        outs = [name + ".unit.cc"],
        cmd = "printf '%%s\\n' %s >$@" % " ".join(lines),
        tags = ["generated"],
    )
    native.cc_library(name = name + "_parts", textual_hdrs = parts)
    getattr(native, kind)(
        name = name,
        srcs = [name + ".unit.cc"] + [src for src in srcs if src not in parts],
        deps = kwargs.pop("deps", []) + [name + "_parts"],
        copts = kwargs.pop("copts", []) + ["-Wno-subobject-linkage"],
        **kwargs
    )
