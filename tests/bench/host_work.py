"""A worker: the peers' host work for one step of N parameters. Both get one flat tensor, which is
their best case and what ZeRO makes, and the fp32 gradient is in place already."""

import sys
import time

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from workers import take_turns

SETTINGS = {"lr": 1e-3, "weight_decay": 0.01}


def main(count):
    master = torch.nn.Parameter(torch.rand(count))
    master.grad, weights = torch.rand(count), torch.zeros(count, dtype=torch.bfloat16)
    moments = {"exp_avg": torch.zeros(count), "exp_avg_sq": torch.zeros(count)}
    peers = {
        "deepspeed": (DeepSpeedCPUAdam([master], **SETTINGS), 0, 0.5),
        "torch": (torch.optim.AdamW([master], **SETTINGS, fused=True), torch.tensor(0.0), 2.0),
    }
    for optimizer, step, _ in peers.values():
        optimizer.state[master] = {"step": step, **moments}

    def measure():
        found = {}
        for name, (optimizer, _, scale) in peers.items():
            torch.ones(1 << 18).sum()  # Wakes the threads, as the norm does offloadd's.
            start = time.perf_counter()
            master.grad.mul_(scale)
            unscaled = time.perf_counter()
            optimizer.step()
            found[f"{name} kernel"] = time.perf_counter() - unscaled
            weights.copy_(master.data)
            found[name] = time.perf_counter() - start
        return found

    take_turns(measure)


if __name__ == "__main__":
    main(int(sys.argv[1]))
