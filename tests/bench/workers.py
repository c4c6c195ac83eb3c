"""Benchmarks in processes of their own, which take turns round by round."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy

HERE = Path(__file__).parent


def native(name, **arguments):
    program = HERE.parents[1] / "bazel-bin/tests/bench" / name
    return [[program, "turns=1", *(f"{key}={value}" for key, value in arguments.items())]]


def script(name, *arguments, ranks=None):
    """One command for each rank."""
    command = [sys.executable, HERE / f"{name}.py", *map(str, arguments)]
    return [[*command, f"{rank}/{ranks}"] for rank in range(ranks)] if ranks else [command]


def take_turns(measure, warm_up=2):
    """A Python worker's side. Libraries print to standard output, so its lines are marked."""
    for _ in range(warm_up):
        measure()
    print("\n{}", flush=True)
    for _ in sys.stdin:
        print("\n" + json.dumps(measure()), flush=True)


def _answer(process):
    for line in process.stdout:
        if line.startswith(("{}", '{"')):
            return json.loads(line)
    raise RuntimeError(f"{process.args} has failed")


class Worker:
    """One process, which answers each line with one of JSON."""

    def __init__(self, command):
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def __enter__(self):
        _answer(self._process)
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def ask(self, line=""):
        print(line, file=self._process.stdin, flush=True)
        return _answer(self._process)


def interleave(rounds, **workers):
    """Returns each worker's figures by name, as arrays over the rounds. Of ranks, the first's."""
    found = {name: [] for name in workers}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        running = {}
        for name, commands in workers.items():
            running[name] = [stack.enter_context(subprocess.Popen(c, **pipes)) for c in commands]
            for process in running[name]:
                stack.callback(process.stdin.close)
            for process in running[name]:
                _answer(process)
        for _ in range(rounds):
            for name, processes in running.items():
                time.sleep(0.03)  # The last one's threads spin for a while.
                for process in processes:
                    print(file=process.stdin, flush=True)
                found[name].append(next(iter([_answer(process) for process in processes])))
    return {
        name: {key: numpy.array([turn[key] for turn in turns]) for key in turns[0]}
        for name, turns in found.items()
    }
