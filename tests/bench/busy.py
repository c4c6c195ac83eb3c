"""A SIMULATION of how busy a GPU is under offloadd, beside DeepSpeed's default path and Reflow.

offloadd's library and daemon really run. The peers' kernels are timed in the same run, and their
steps are worked out from those times. It takes about 18 GiB of RAM.
"""

import argparse
import collections
import contextlib
import statistics

import early_finetune
from chart import draw_busy
from daemons import ROOT
from peers import LLAMA, let_deepspeed_compile, listed, table
from workers import Worker, native, script

# The forward pass over an ordinary update, the passes in a step, those that are sent, and the aim.
SINGLE = [(0.22, 1, 1, 0.52), (0.4, 1, 1, 0.80), (0.7, 1, 1, 0.94), (0.08, 16, 1, 0.80)]
SUMMED = [(0.11, 4, 4, 0.55), (0.22, 4, 4, 0.80), (0.08, 16, 16, 0.65)]
COMPACT = [(0.22, 1, 1, 0.64), (0.4, 1, 1, 0.92)]
PEER_ELEMENTS = 1 << 26


def peer_steps(forward, passes, kernels):
    """The seconds of a step. The peers get copies, norms and the late embedding for nothing."""
    ready, persist, add = (kernels[key] for key in ("ready", "persist", "add"))
    compute, sums = 3 * forward * passes, (passes - 1) * add

    def reflow(again):
        last_backward = max(2 * forward, ready + (add if passes > 1 else 0))
        return max(compute - 2 * forward + last_backward + again, sums + ready + again + persist)

    return {
        "DeepSpeed": compute + kernels["deepspeed"],
        "Reflow": reflow(ready),
        "Reflow, unclipped": reflow(0),
    }


class Grid:
    def __init__(self, stack, steps, tensors):
        self._steps, self._tensors = steps, tensors
        self._updates = collections.deque(maxlen=3)  # The last ordinary updates' seconds.
        self._ordinary = stack.enter_context(self.trainer(early=0))
        works = ("host_work", "reflow_work")
        self._peers = [stack.enter_context(Worker(script(w, PEER_ELEMENTS)[0])) for w in works]

    def trainer(self, **options):
        options |= {"tensors": listed(self._tensors), "recording": early_finetune.RECORDING}
        return Worker(native("busy", **options)[0])

    def _step(self, trainer, f, passes, sent, clips):
        """One step of each side, all within a second or two, since the machine's speed drifts."""
        self._updates.append(self._ordinary.ask("0 1 1 1 1")["update"])
        forward = f * statistics.fmean(self._updates)
        row = f"{forward} {passes} {sent} {clips} 1"
        answer = trainer.ask(row)
        kernels = {
            k: v * sum(self._tensors) / PEER_ELEMENTS
            for p in self._peers
            for k, v in p.ask().items()
        }
        seconds = peer_steps(forward, passes, kernels)
        if clips:
            del seconds["Reflow, unclipped"]
            seconds["offloadd"] = answer["seconds"]
            if sent == 1:
                seconds["not early"] = self._ordinary.ask(row)["seconds"]
        else:
            seconds = {
                "Reflow, unclipped": seconds["Reflow, unclipped"],
                "unclipped": answer["seconds"],
            }
        return {"compute": 3 * forward * passes, "early": answer["early"]} | seconds

    def measure(self, trainer, f, passes, sent):
        """Each side's busy over all its steps, and the share of early weights."""
        found = {}
        for clips, count in ((0, self._steps // 2), (1, self._steps)):
            # In the first two, the job learns the passes and the norm.
            steps = [self._step(trainer, f, passes, sent, clips) for _ in range(2 + count)][2:]
            means = {key: statistics.fmean(step[key] for step in steps) for key in steps[0]}
            found["early"], compute = means.pop("early"), means.pop("compute")
            found |= {name: compute / seconds for name, seconds in means.items()}
        return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=24, help="clipped ones, for each row")
    parser.add_argument(
        "--small-embedding",
        action="store_true",
        help="run only the rows that the embedding limits, with one of 2%% of the model",
    )
    arguments = parser.parse_args()
    tensors, by_format = LLAMA, (SINGLE + SUMMED, [], COMPACT)
    if arguments.small_embedding:
        tensors, by_format = [LLAMA[0] // 6, *LLAMA[1:]], (SINGLE[2:3], [], COMPACT[1:])
    if not early_finetune.RECORDING.exists():
        early_finetune.main(["--passes", "1"])
    let_deepspeed_compile()
    rows, curves = [], {}
    columns = (
        "offloadd",
        "early",
        "not early",
        "DeepSpeed",
        "Reflow",
        "unclipped",
        "Reflow, unclipped",
    )
    with contextlib.ExitStack() as stack:
        grid = Grid(stack, arguments.steps, tensors)
        # A job keeps its sums once it has them, so those rows come last.
        for state_format, cases in enumerate(by_format):
            with (
                grid.trainer(format=state_format) if cases else contextlib.nullcontext() as trainer
            ):
                for f, passes, sent, aim in cases:
                    found = grid.measure(trainer, f, passes, sent)
                    note = ", compact" * bool(state_format) + ", on the device" * (sent < passes)
                    figures = (f"{found[key]:.2f}" if key in found else "-" for key in columns)
                    rows.append([f"{f}", f"{passes}{note}", f"{aim:.2f}", *figures])
                    print(*rows[-1], sep="\t", flush=True)
                    if passes == 1 and not state_format:
                        curves[f] = found
    titles = [
        "f",
        "Passes",
        "Aim",
        "offloadd",
        "Share early",
        "Without the early update",
        "DeepSpeed",
        "Reflow",
    ]
    print(table([*titles, "offloadd, unclipped", "Reflow, unclipped"], rows))
    if not arguments.small_embedding:
        draw_busy(curves, ROOT / "docs/busy.png")


if __name__ == "__main__":
    main()
