"""Kills, stops and interrupts the real daemon and its trainers, and resets their connections, at
random moments. Each run must still end with the bits of an undisturbed one.

usage: kill_loop.py [EVENTS [SEED [mesh]]]

With "mesh", four ranks train on a mesh of 2 by 2. Otherwise two have the whole weights.
"""

import collections
import contextlib
import functools
import itertools
import os
import random
import re
import select
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import offloadd
from daemons import free_port, wait_until
from disturbed_trainer import Variant, train
from forked import Ranks, succeed
from reference import same_bits
from resetting_proxy import ResettingProxy
from supervisor import SupervisedDaemon

STEPS = 40
RANKS = ([0], [1], [0, 1])
# What happens, to whom, and how often.
EVENTS = {
    ("SIGKILL", "the daemon"): 7,
    ("SIGTERM", "the daemon"): 1,
    ("SIGSTOP", "the daemon"): 1,
    ("SIGKILL", "trainers"): 3,
    ("SIGTERM", "trainers"): 1,
    ("SIGINT", "trainers"): 4,
    ("SIGSTOP", "trainers"): 1,
}
# Each kind of run goes round these. The early update is used only in RAM, and without TCP.
VARIANTS = [
    Variant(early=True, passes=1),
    Variant(early=True, passes=4, state_format="compact", average_decay=0.9),
    Variant(),
    Variant(early=True, passes=1, state_format="bf16", average_decay=0.5),
    Variant(early=True, passes=2),
    Variant(early=True, passes=1, state_format="compact"),
]
MOMENTS = {b".": "after a commit", b"s": "in a save", b"l": "in a load", b"f": "in a forecast"}
RESET = {("a reset", "the connections"): 16}


def await_moment(dice, fifo, forecasts):
    """Any moment; or one just after a commit, or in a save, a load or a forecast."""
    if dice.random() < 0.4:
        time.sleep(dice.uniform(0, dice.choice([0.02, 0.3])))
        return "at any moment"
    wanted = dice.choice([b"."] * 4 + [b"s", b"l"] + [b"f"] * 3 * forecasts)
    with open(os.open(fifo, os.O_RDWR | os.O_NONBLOCK), "rb", buffering=0) as beat:
        beat.read()
        while select.select([beat], [], [], 2)[0]:
            if wanted in beat.read():
                most = dice.choice([0, 0.002, 0.02]) if wanted in b".f" else 0.15
                time.sleep(dice.uniform(0, most))
                return MOMENTS[wanted]
    return "at any moment"


def send(pids, name, dice):
    for how in [getattr(signal, name), *[signal.SIGCONT] * (name == "SIGSTOP")]:
        time.sleep(dice.uniform(0, 0.3) * (how == signal.SIGCONT))
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, how)


def disturb(daemon, proxy, ranks, dice, counts, folder):
    """Returns whether a trainer was ended."""
    events = EVENTS | (RESET if proxy else {})
    what, whom = dice.choices(list(events), events.values())[0]
    counts[f"{what} for {whom}"] += 1
    if whom == "the connections":
        proxy.reset()
    elif whom == "the daemon" and what != "SIGSTOP":
        daemon.kill(getattr(signal, what))
    elif whom == "the daemon":
        send([daemon.pid], what, dice)
    else:
        pids = [ranks.processes[rank].pid for rank in dice.choice(RANKS)]
        if what == "SIGINT":
            wait_until(lambda: all((folder / f"ready-{pid}").exists() for pid in pids))
        elif what == "SIGKILL" and dice.random() < 0.25:
            daemon.kill()
        send(pids, what, dice)
    return whom == "trainers" and what in ("SIGKILL", "SIGTERM")


def disturbed_run(daemon, proxy, arguments, dice, counts, most_events):
    folder = arguments[-1]
    while True:
        ranks = Ranks(arguments[-2].ranks, train, *arguments, timeout=60)
        ended_a_rank = False
        while counts["events"] < most_events and not ended_a_rank:
            moment = await_moment(dice, folder / "beat", arguments[-2].early)
            if not all(process.is_alive() for process in ranks.processes):
                break
            counts.update(["events", f"events {moment}"])
            ended_a_rank = disturb(daemon, proxy, ranks, dice, counts, folder)
        # As torchrun does, end the other rank too, but not always at once.
        results = ranks.results(dice.choice([0, 0.3]) if ended_a_rank else 240)
        wrong = (offloadd.DataLossError, offloadd.ConfigError, AssertionError)
        assert not any(isinstance(result, wrong) for result in results), results
        # Over TCP, a trainer that starts while the daemon is away is refused, and started again.
        if not ended_a_rank and not any("no daemon took" in str(result) for result in results):
            assert all(isinstance(result, tuple) for result in results), results
            return results


def kill_loop(events, seed, steps=STEPS, is_on_mesh=False):
    dice, counts, port = random.Random(seed), collections.Counter(), free_port()
    with (
        tempfile.TemporaryDirectory() as name,
        SupervisedDaemon("--nvme-dir", name, "--listen", f"127.0.0.1:{port}") as daemon,
        ResettingProxy(port) as tcp,
    ):
        folder = Path(name)
        os.mkfifo(folder / "beat")

        @functools.cache
        def expected(variant):
            results = succeed(
                variant.ranks, train, daemon.address, "ram", "calm", steps, variant, folder
            )
            daemon.ask("drop", "calm", "--force")
            return results

        for share, storage, proxy in ((0.55, "ram", None), (0.8, "nvme", None), (1, "ram", tcp)):
            variants = itertools.cycle(VARIANTS if share < 0.6 else VARIANTS[1:])
            while counts["events"] < share * events:
                variant = next(variants)._replace(is_on_mesh=is_on_mesh)
                counts["runs"] += 1
                job = f"run {counts['runs']}"
                arguments = ((proxy or daemon).address, storage, job, steps, variant, folder)
                results = disturbed_run(daemon, proxy, arguments, dice, counts, share * events)
                for (state, history), right in zip(
                    results, expected(variant._replace(early=False)), strict=True
                ):
                    assert history == right[1], f"seed {seed}, {job}"
                    assert same_bits(state, right[0]), f"seed {seed}, {job}"
                daemon.restart()
                daemon.ask("drop", job, "--force")
                shutil.rmtree(folder / f"{job} checkpoint", ignore_errors=True)
        starts, log = re.split(r".* serves .*", daemon.log), (folder / "trainers.log").read_text()
        counts["updates left unfinished"] = sum("being finished" in start for start in starts)
        counts["shards rolled forward"] = log.count("had voted on")
        counts["loads made again"] = log.count("finishes the load")
        counts["early steps of a rank"] = log.count("stepped early")
        counts["interrupts caught"] = log.count("caught Ctrl-C")
        daemon.restart()
        assert daemon.store == []
    return counts


if __name__ == "__main__":
    given = [int(argument) for argument in sys.argv[1:3]]
    found = kill_loop(*given, *[1000, 0][len(given) :], is_on_mesh=sys.argv[3:] == ["mesh"])
    for name, count in sorted(found.items()):
        print(f"{count:6} {name}")
    print("Every run ended with the bits of the undisturbed one.")
