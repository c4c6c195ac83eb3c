"""Runs clang-tidy on the compile commands that `bazel aquery` prints to standard input.

usage: tidy.py OUTPUT_BASE [FILE]...
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def tidy(source: str, flags: list[str]) -> bool:
    command = ["clang-tidy", "--quiet", source, "--", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main(output_base: str, *only: str) -> int:
    commands = {}
    for action in json.load(sys.stdin)["actions"]:
        arguments = action["arguments"][1:]
        source = arguments[arguments.index("-c") + 1]
        if not source.startswith("bazel-out/") and (not only or source in only):
            kept = [
                a
                for a in arguments[: arguments.index("-c")]
                if a != "-fno-canonical-system-headers"
            ]
            flags = [f"{output_base}/{a}" if a.startswith("external/") else a for a in kept]
            # One SIMD target is enough to check the source, and much quicker.
            commands[source] = [*flags, "-DHWY_COMPILE_ONLY_STATIC", "-Wno-unknown-warning-option"]
    largest_first = sorted(commands, key=lambda source: -Path(source).stat().st_size)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(lambda source: tidy(source, commands[source]), largest_first))
    print(f"clang-tidy: {sum(passed)} of {len(passed)} files are clean")
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
