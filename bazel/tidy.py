"""Runs clang-tidy on the compile commands that `bazel aquery` prints to standard input.

Nearly all its time goes into system headers, so files of one top-level folder are checked together,
as one translation unit. That would hide a missing include, which --alone finds: it compiles each
file by itself.

usage: tidy.py OUTPUT_BASE [--alone] [FILE]...
"""

import argparse
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

MOST_FILES = 60
# One SIMD target is enough to check the source, and much quicker.
FLAGS = ["-DHWY_COMPILE_ONLY_STATIC", "-Wno-unknown-warning-option", "-Wthread-safety"]
# clang-tidy does not run without one check of its own.
ONLY_COMPILE = "--checks=-*,clang-diagnostic-thread-safety*,misc-definitions-in-headers"
# What a line in the first column declares.
DECLARED = re.compile(
    r"^(?:(?:class|struct) (\w+)|\w[^=(\n]*?[ *&](\w+)(?:\[\w*\])? ?[=({;])", re.M
)


@dataclass
class Batch:
    kind: str
    sources: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    names: set[str] = field(default_factory=set)


def batches_of(commands: dict[str, list[str]]) -> list[Batch]:
    batches: list[Batch] = []
    for source, flags in sorted(commands.items()):
        text = Path(source).read_text()
        alone = source.endswith(".c") or re.search(r'^#(define|include ".*\.c[cu]")', text, re.M)
        kind = source if alone else Path(source).parts[0]
        names = {a or b for a, b in DECLARED.findall(text)} - {"offloadd"}
        fitting = (
            b
            for b in batches
            if b.kind == kind and len(b.sources) < MOST_FILES and not b.names & names
        )
        if (batch := next(fitting, None)) is None:
            batches.append(batch := Batch(kind))
        batch.sources.append(source)
        batch.flags += flags
        batch.names |= names
    return sorted(batches, key=lambda batch: -len(batch.sources))


def tidy(sources: list[str], flags: list[str], *options: str) -> bool:
    unit = Path(sources[0])
    if len(sources) > 1:
        unit = Path("build/tidy") / sources[0]
        unit.parent.mkdir(parents=True, exist_ok=True)
        unit.write_text("".join(f'#include "{source}"  // NOLINT\n' for source in sources))
    command = ["clang-tidy", "--quiet", *options, str(unit), "--", *flags, *FLAGS]
    result = subprocess.run(command, capture_output=True, text=True)
    clash = re.search(
        r".*(redefinition|ambiguous|redeclar).*clang-diagnostic-error.*", result.stdout
    )
    if clash and len(sources) > 1:
        print(f"checking apart, because of {clash[0]}", flush=True)
        return all([tidy(sources[::2], flags), tidy(sources[1::2], flags)])
    if result.returncode:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def compile_commands(output_base: str, only: list[str]) -> dict[str, list[str]]:
    commands = {}
    for action in json.load(sys.stdin)["actions"]:
        arguments = action["arguments"][1:]
        source = arguments[arguments.index("-c") + 1]
        flags = [
            f"{output_base}/{a}" if a.startswith("external/") else a
            for a in arguments[: arguments.index("-c")]
            if not a.startswith(("-fno-canonical", "-fsched", "-mtune-ctrl"))  # GCC alone has them.
        ]
        is_unit = source.endswith(".unit.cc")
        for part in re.findall(r'"(.*)"', Path(source).read_text()) if is_unit else [source]:
            if not part.startswith("bazel-out/") and (not only or part in only):
                commands[part] = flags
    return commands


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("output_base")
    parser.add_argument("--alone", action="store_true")
    parser.add_argument("files", nargs="*")
    arguments = parser.parse_intermixed_args()
    commands = compile_commands(arguments.output_base, arguments.files)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        if arguments.alone:
            passed = list(
                pool.map(lambda file: tidy([file], commands[file], ONLY_COMPILE), commands)
            )
        else:
            passed = list(
                pool.map(lambda batch: tidy(batch.sources, batch.flags), batches_of(commands))
            )
    print(f"clang-tidy: {sum(passed)} of {len(passed)} batches are clean, of {len(commands)} files")
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
