"""Stage 3 on two ranks, beside DeepSpeed's stage 3 and plain FSDP2 with CPU offload."""

import argparse

import numpy
from daemons import free_port
from peers import fast_dtype, figure, let_deepspeed_compile, ms, table
from workers import interleave, script

RANKS = 2
SIDES = {
    "offloadd": ("offloadd", 5e7),
    "DeepSpeed": ("deepspeed", 5e7),
    "FSDP2": ("plain_fsdp2", 0),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--passes", type=int, default=1, help="in each step")
    arguments = parser.parse_args()
    let_deepspeed_compile()
    dtype = fast_dtype()
    workers = {
        name: script(
            "engine", library, 3, arguments.passes, "full", dtype, bucket, free_port(), ranks=RANKS
        )
        for name, (library, bucket) in SIDES.items()
    }
    found = interleave(arguments.rounds, **workers)
    ours = found["offloadd"]
    rows = [
        [
            name,
            ms(side["seconds"]),
            figure(side["seconds"] / ours["seconds"], ".2f"),
            ms(side["whole step"]),
            figure(side["whole step"] / ours["whole step"], ".2f"),
            f"{side['bytes'][-1] / 2**20:.0f}",
        ]
        for name, side in found.items()
    ]
    titles = ["Backward and step, ms", "Over offloadd's", "Whole step, ms", "Over offloadd's"]
    print(table([f"In {dtype}", *titles, "RAM, MiB"], rows))
    share = 100 * ours["checks"] * ours["one check"] / ours["whole step"]
    print(
        f"A step has {numpy.median(ours['checks']):.0f} checks of {ms(ours['one check'])} ms each, "
        f"which is {figure(share, '.2f')}% of it."
    )


if __name__ == "__main__":
    main()
