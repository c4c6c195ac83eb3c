"""A worker: the host work of DeepSpeed's Reflow for a step of N parameters, by its own kernels."""

import os
import sys
import time

import torch
from deepspeed.runtime.reflow.reflow_cpu_adam import ReflowCPUAdam
from workers import take_turns


def main(count):
    master = torch.nn.Parameter(torch.rand(count))
    gradient, other = torch.rand(count).bfloat16(), torch.zeros(count, dtype=torch.bfloat16)
    optimizer = ReflowCPUAdam([master], lr=1e-3, num_threads=len(os.sched_getaffinity(0)))
    state = optimizer._ensure_param_state(master)
    state["step"] += 1
    settings = optimizer.opt_id, 1, 1e-3, 0.9, 0.999, 1e-8, 0.0, True
    arrays = master.data, gradient, state["exp_avg"], state["exp_avg_sq"], other
    kernels = {
        "ready": lambda: optimizer.ds_opt_adam.reflow_adam_update_params_halfgrad(
            *settings, *arrays, 1.0
        ),
        "persist": lambda: optimizer.step_state_halfgrad([gradient], 1.0),
        "add": lambda: optimizer.bf16_accumulate(other, gradient),
    }

    def seconds_of(kernel):
        start = time.perf_counter()
        kernel()
        optimizer.memory_fence()
        return time.perf_counter() - start

    take_turns(lambda: {name: seconds_of(kernel) for name, kernel in kernels.items()})


if __name__ == "__main__":
    main(int(sys.argv[1]))
