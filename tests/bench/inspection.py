"""How much inspecting once a second slows a job that does nothing but step, on all the cores."""

import threading
import time

import offloadd
import torch
from daemons import Daemon
from peers import figure, gpt2

ROUNDS, SECONDS = 15, 2
COMMANDS = {
    "top": ["top", "--once"],
    "inspect": ["inspect"],
    "inspect, one layer": ["inspect", "job", "h.5.*"],
    "a slice of 1,000": ["inspect", "job", "h.5.2", "--slice", "exp_avg:0:1000"],
    "inspect, all tensors": ["inspect", "job", "*"],
}


def step_seconds(optimizer, daemon, command):
    stop, start, failures = threading.Event(), time.perf_counter(), []

    def inspect():
        for second in range(SECONDS if command else 0):
            time.sleep(max(start + second + 0.2 - time.perf_counter(), 0))
            failures.append(daemon.ctl(*command).stderr)
        time.sleep(max(start + SECONDS - time.perf_counter(), 0))
        stop.set()

    threading.Thread(target=inspect).start()
    steps = 0
    while not stop.is_set():
        optimizer.step()
        steps += 1
    assert not any(failures), failures
    return (time.perf_counter() - start) / steps


def main():
    params = {
        f"h.{(i - 2) // 12}.{(i - 2) % 12}": torch.nn.Parameter(torch.rand(size).bfloat16())
        for i, size in enumerate(gpt2())
    }
    for param in params.values():
        param.grad = torch.rand_like(param)
    with Daemon() as daemon:
        optimizer = offloadd.AdamW(params.items(), job="job", address=daemon.address)
        slowdowns = {name: [] for name in COMMANDS}
        for _ in range(ROUNDS):
            times = [step_seconds(optimizer, daemon, c) for c in (None, *COMMANDS.values(), None)]
            for name, seconds in zip(COMMANDS, times[1:], strict=False):
                slowdowns[name].append(100 * (2 * seconds / (times[0] + times[-1]) - 1))
        optimizer.close()
    print(f"a step takes {1e3 * times[0]:.0f} ms; slowdown in %, medians (quartiles) of {ROUNDS}")
    for name, values in slowdowns.items():
        print(f"{name:24} {figure(values, '.1f')}")


if __name__ == "__main__":
    main()
