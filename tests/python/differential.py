"""Trains seeded random models and scripts in plain PyTorch and at stages 2 and 3, on 1 to 3 ranks.

It accepts two outcomes: equal losses, norms, weights and moments, or a refusal on every rank.
"""

import argparse
import collections
import datetime
import os
import re
import sys
import traceback

import offloadd
import torch.distributed as dist
from daemons import Daemon
from forked import Ranks
from random_scripts import Script

STAGES = (2, 3)
EQUAL, REFUSED, FAILED = "equal", "refused", "FAILED"
PATIENCE = 20  # Seconds, after which a collective counts as hung.


def outcome_of(seed, stage):
    try:
        Script(seed).compare(stage)
    except offloadd.ConfigError as error:
        return REFUSED, str(error)
    except Exception:
        return FAILED, traceback.format_exc()
    return EQUAL, ""


def play_in_turn(_rank, cases):
    """Stops after an outcome that is not equal, since the ranks may then be out of step."""
    side = dist.new_group(timeout=datetime.timedelta(seconds=3 * PATIENCE), backend="gloo")
    outcomes = []
    for case in cases:
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, outcome_of(*case), side)
        kinds = {kind for kind, _ in everyone}
        if kinds in ({EQUAL}, {REFUSED}):
            outcomes.append(everyone[0])
        else:
            texts = [f"rank {rank}: {kind} {text}" for rank, (kind, text) in enumerate(everyone)]
            outcomes.append((FAILED, "\n".join(texts)))
        if kinds != {EQUAL}:
            break
    return outcomes


def sweep(seeds):
    """Yields each seed and stage with its outcome, and the message or trace that goes with it."""
    for ranks in (1, 2, 3):
        cases = [(s, stage) for s in seeds if Script(s).ranks == ranks for stage in STAGES]
        count = 40
        while cases:
            results = Ranks(ranks, play_in_turn, cases[:count], timeout=PATIENCE).results(300)
            if all(isinstance(result, list) for result in results):
                outcomes = results[0]
            elif count > 1:  # A rank has died or hung, so the cases are tried singly.
                outcomes, count = [], 1
            else:
                outcomes, count = [(FAILED, f"a rank died or hung: {results}")], 40
            for outcome in outcomes:
                yield *cases.pop(0), *outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="?", default=500)
    parser.add_argument("first", type=int, nargs="?", default=0)
    arguments = parser.parse_args()
    counts = collections.Counter()
    with Daemon() as daemon:
        os.environ.update(OFFLOADD_ADDRESS=daemon.address, CUDA_VISIBLE_DEVICES="")
        seeds = range(arguments.first, arguments.first + arguments.seeds)
        for seed, stage, kind, text in sweep(seeds):
            if kind != EQUAL:
                print(f"Seed {seed}, stage {stage}, {kind}: {Script(seed)}\n{text}\n", flush=True)
            reason = re.sub(r"'[^']*'|\d+", "_", text)[:100] if kind == REFUSED else ""
            counts[stage, kind, reason] += 1
    for (stage, kind, reason), count in sorted(counts.items()):
        print(f"Stage {stage}: {count} {kind} {reason}")
    return int(any(kind == FAILED for _, kind, _ in counts))


if __name__ == "__main__":
    sys.exit(main())
