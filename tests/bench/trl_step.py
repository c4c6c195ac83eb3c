"""One TRL command on two ranks, with and without `python -m offloadd run` before it.

It trains GPT-2 124M on the CPU. The time is that of a whole step, and the RAM is how much one rank
and its daemon grow beyond the bare model.
"""

import argparse
import sys

from daemons import free_port
from peers import fast_dtype, figure, let_deepspeed_compile, ms, table
from workers import interleave, script

PREFIX = [sys.executable, "-m", "offloadd", "run"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--passes", type=int, default=2, help="in each step")
    arguments = parser.parse_args()
    let_deepspeed_compile()
    dtype, rows = fast_dtype(), []
    for stage in (2, 3):
        ours, theirs = (
            script("trl_worker", stage, arguments.passes, dtype, free_port(), ranks=2) for _ in "ab"
        )
        found = interleave(arguments.rounds, ours=[PREFIX + each for each in ours], theirs=theirs)
        times, peaks = ([side[key] for side in found.values()] for key in ("seconds", "bytes"))
        sizes = [f"{peak[-1] / 2**20:.0f}" for peak in peaks]
        speed, share = figure(times[1] / times[0], ".2f"), f"{peaks[0][-1] / peaks[1][-1]:.2f}"
        rows.append([f"Stage {stage}", *map(ms, times), speed, *sizes, share])
    titles = [f"A step in {dtype}", "offloadd, ms", "DeepSpeed, ms", "Times its speed"]
    print(table([*titles, "offloadd, MiB", "DeepSpeed, MiB", "Share of its RAM"], rows))


if __name__ == "__main__":
    main()
