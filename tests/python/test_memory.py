"""Counts of bytes, which do not depend on the machine."""

import offloadd
import pytest
import torch
from daemons import Daemon, status_bytes, watch_peak
from forked import succeed

LAYERS, WIDTH = 32, 2000
PARAMETERS = LAYERS * WIDTH * WIDTH  # 128M
BUCKET = 2 * 2**23  # The default, in bytes of bf16.


class Layer(torch.nn.Linear):
    def forward(self, x):
        """Its gradient has the full size, without a product that some CPUs emulate slowly."""
        return x + self.weight[0]


def make_model(device):
    layers = (Layer(WIDTH, WIDTH, False, device, torch.bfloat16) for _ in range(LAYERS))
    return torch.nn.Sequential(*layers), torch.ones(1, WIDTH, device=device, dtype=torch.bfloat16)


def measure_host(_rank, passes):
    watch_peak()  # Or the heap would keep the warm-up's gradients, and hide as many later ones.
    model, x = make_model("cpu")
    model(x).sum().backward()  # Brings in torch's own buffers.
    model.zero_grad()
    with Daemon() as daemon:
        before = watch_peak()
        optimizer = offloadd.AdamW(model.parameters(), address=daemon.address)
        wrapped = offloadd.DataParallel(model, optimizer)
        peaks = []
        for _ in range(4):
            for _ in range(passes):
                wrapped(x).sum().backward()
            optimizer.step()
            optimizer.synchronize()
            peaks.append(daemon.status_bytes("VmHWM"))
        private = status_bytes("VmHWM") - before - 2 * PARAMETERS  # Less the shared slots.
        counted = daemon.ask("status")["memory_used_bytes"]
        planned = daemon.ask("plan", "128M", *["--accumulate"] * (passes - 1))["ram_bytes"]
        optimizer.close()
    return peaks, private, counted, planned


@pytest.mark.parametrize(("passes", "bound"), [(1, 14.5), (2, 18.5)])
def test_host_bytes_for_each_parameter(passes, bound, record_property):
    ((peaks, private, counted, planned),) = succeed(1, measure_host, passes)
    # The daemon has touched every page of its shared memory, so its peak counts them all.
    record_property("bytes_per_parameter", peaks[-1] / PARAMETERS)
    record_property("plan_over_peak", planned / peaks[-1])
    record_property("trainer_bytes", private)
    assert bound - 0.5 < peaks[-1] / PARAMETERS <= bound
    assert peaks[-1] - peaks[0] < 1 << 20
    assert counted == pytest.approx(peaks[-1], rel=0.02)
    assert planned == pytest.approx(peaks[-1], rel=0.05)
    assert private < 96 << 20 < 2 * PARAMETERS


@pytest.mark.cuda
@pytest.mark.whole_gpu
def test_cuda_holds_four_buckets_and_one_gradient(record_property):
    model, x = make_model("cuda")
    warm = offloadd.AdamW([model[0].weight])  # Loads the kernels, whose code takes device memory.
    model(x).sum().backward()
    warm.step()
    warm.close()
    model.zero_grad()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allocated, outside = torch.cuda.memory_allocated(), outside_torch()
    optimizer = offloadd.AdamW(model.parameters())
    wrapped = offloadd.DataParallel(model, optimizer)
    for _ in range(4):
        wrapped(x).sum().backward()
        optimizer.step()
    inside, outside = torch.cuda.max_memory_allocated() - allocated, outside_torch() - outside
    record_property("torch_and_library_bytes", (inside, outside))
    assert inside < 2 * WIDTH * WIDTH + (2 << 20)
    assert outside <= 4 * BUCKET + (4 << 20)
    optimizer.close()


def outside_torch():
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()
