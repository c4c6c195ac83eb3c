"""The contracts of NCCL and of torch's process groups, on gloo."""

import datetime
import os
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import cpu_fsdp  # noqa: F401
import offloadd
import pytest
import torch
import torch._C._distributed_c10d as c10d
import torch.distributed as dist
from daemons import free_port, wait_until
from forked import succeed
from offloadd._job import job
from offloadd._ranks import groups, second_connection
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

needs_nccl = pytest.mark.skipif(not dist.is_nccl_available(), reason="this torch has no NCCL")
DONE = SimpleNamespace(wait=lambda: None)


def lent_ranks(optimizer):
    return optimizer._core.link.job.handle.data_ranks


def lose_a_gather(_rank, lost):
    """From one all-gather on, a SIMULATED dead peer leaves the buffer as it was."""
    weight = nn.Parameter(torch.zeros(64))
    optimizer = offloadd.SGD([weight], lr=1, process_group=dist.group.WORLD)
    weight.grad = torch.ones(64)
    optimizer.step()
    ranks, calls = lent_ranks(optimizer), []
    gather = ranks._gather

    def simulated(*arguments):
        calls.append(None)
        return gather(*arguments) if len(calls) <= lost else DONE

    ranks._gather = simulated
    try:
        optimizer.step()
    except offloadd.Error as error:
        return str(error)
    return len(calls), weight.unique().tolist()


def lose_each_gather(rank):
    outcomes = [lose_a_gather(rank, 0)]
    while isinstance(outcomes[-1], str):
        outcomes.append(lose_a_gather(rank, len(outcomes)))
    return outcomes


def test_a_collective_that_silently_brings_nothing_fails_the_step():
    for *errors, whole in succeed(2, lose_each_gather):
        assert whole == (len(errors), [-2])
        assert all("brought nothing from rank" in error for error in errors)


def count_rounds_of_a_read(_rank):
    weight = nn.Parameter(torch.arange(4 << 20, dtype=torch.float32))
    optimizer = offloadd.SGD([weight], process_group=dist.group.WORLD)
    ranks, sizes = lent_ranks(optimizer), []
    gather = ranks._gather
    ranks._gather = lambda whole, mine: sizes.append(whole.nbytes) or gather(whole, mine)
    assert torch.equal(optimizer.read(weight, "master"), weight)
    return [size >> 20 for size in sizes if size > 1000]


def test_state_is_gathered_a_bucket_at_a_time():
    assert succeed(2, count_rounds_of_a_read) == [[16]] * 2


def record_order(rank):
    """Rank 1 dawdles after each step, long enough for its helper thread to wake."""
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    optimizer = offloadd.SGD(model.parameters(), process_group=dist.group.WORLD)
    wrapped = offloadd.DataParallel(model, optimizer, bucket_size=64)
    ranks, order, pending = lent_ranks(optimizer), [], []
    gather = ranks._gather
    ranks._gather = lambda *arguments: order.append("ours") or gather(*arguments)

    def scripts(*_):
        time.sleep(0.1 * rank)
        order.append("script's")
        pending.append(dist.all_reduce(torch.ones(1), async_op=True))  # As under NCCL.

    model[1].register_forward_pre_hook(scripts)
    for _ in range(3):
        scripts()
        wrapped(torch.ones(8)).sum().backward()
        optimizer.step()
    optimizer.close()
    for work in pending:
        work.wait()
    return order


def test_ranks_of_different_speeds_use_the_two_connections_in_one_order():
    first, second = succeed(2, record_order)
    assert first == second


def read_alone_while_the_other_does_nothing(rank, folder):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    optimizer = offloadd.SGD(model.parameters(), process_group=dist.group.WORLD)
    offloadd.DataParallel(model, optimizer, bucket_size=64)(torch.ones(8)).sum().backward()
    optimizer.step()
    if rank == 0:
        torch.save(model.state_dict(), folder / "part")
        (folder / "part").rename(folder / "model")
    wait_until((folder / "model").exists)
    torch.testing.assert_close(torch.load(folder / "model"), model.state_dict(), rtol=0, atol=0)


def test_a_rank_gets_its_weights_from_one_that_waits_for_a_file(tmp_path):
    succeed(2, read_alone_while_the_other_does_nothing, tmp_path)


class SimulatedNccl:
    """gloo under NCCL's name. Its shutdown waits for ranks that never come."""

    def __init__(self, store, rank, size, *_):
        self._gloo = c10d.ProcessGroupGloo(store, rank, size, datetime.timedelta(seconds=60))

    def __getattr__(self, name):
        return getattr(self._gloo, name)

    def shutdown(self):
        threading.Event().wait()

    def abort(self):
        print("aborted", flush=True)


SimulatedNccl.__name__ = "ProcessGroupNCCL"


def simulate_nccl():
    first = SimulatedNccl.__new__(SimulatedNccl)
    first._gloo = dist.group.WORLD._get_backend(torch.device("cpu"))
    groups.backend_for = lambda _, device: (first, device)


def close_alone(rank, folder):
    simulate_nccl()
    second_connection._SHUTDOWN_SECONDS = 0.1
    model = nn.Linear(8, 1)
    optimizer = offloadd.SGD(model.parameters(), process_group=dist.group.WORLD)
    offloadd.DataParallel(model, optimizer)(torch.ones(8)).backward()
    optimizer.step()
    if rank == 1:
        optimizer.close()
        (folder / "closed").touch()
    return wait_until((folder / "closed").exists)


@needs_nccl
def test_one_rank_can_close_while_the_others_go_on(tmp_path):
    assert succeed(2, close_alone, tmp_path) == [True] * 2


FAILS_ALONE = """
import time, offloadd, torch, torch.distributed as dist, test_collectives
dist.init_process_group("gloo")
test_collectives.simulate_nccl()
model = torch.nn.Linear(8, 1)
optimizer = offloadd.SGD(model.parameters(), process_group=dist.group.WORLD)
offloadd.DataParallel(model, optimizer)(torch.ones(8)).backward()
optimizer.step()
time.sleep(600) if dist.get_rank() == 0 else 1 / 0
"""


@needs_nccl
def test_a_rank_that_raises_ends_without_waiting_for_the_others():
    path = os.pathsep.join([os.path.dirname(__file__), os.environ.get("PYTHONPATH", "")])
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": path}
    command = [sys.executable, "-c", FAILS_ALONE]
    with subprocess.Popen(command, env=env | {"RANK": "0"}) as first:
        try:
            second = subprocess.run(
                command, env=env | {"RANK": "1"}, capture_output=True, text=True, timeout=200
            )
        finally:
            first.kill()
    assert (second.returncode, second.stdout) == (1, "aborted\n"), second.stderr


@needs_nccl
def test_each_nccl_class_of_this_torch_takes_our_arguments():
    kinds = {getattr(c10d, name) for name in dir(c10d) if name.startswith("ProcessGroupNCCL")}
    for kind in kinds:
        assert kind.__name__ in second_connection._NCCL_CLASSES
        device, timeout = torch.device("cuda", 0), datetime.timedelta(seconds=5)
        arguments = second_connection.nccl_arguments(kind, timeout, device)
        signature = next(line for line in kind.__init__.__doc__.splitlines() if "options:" in line)
        assert len(arguments) == 1 + ("device" in signature), signature
        assert hasattr(kind, "abort")
        assert hasattr(kind, "shutdown") or hasattr(kind, "_shutdown")


def step_by_way_of_a_device(rank):
    """A SIMULATION of a group with only NCCL: another name for the CPU stands for the GPU."""
    group = dist.new_group(backend="cuda:gloo")
    backend = group._get_backend(torch.device("cuda"))
    groups.backend_for = lambda *_: (backend, torch.device("cpu", 0))
    weight = nn.Parameter(torch.full((100,), float(rank)))
    optimizer = offloadd.SGD([weight], lr=1, process_group=group)
    assert lent_ranks(optimizer)._detour is not None
    weight.grad = torch.full((100,), 1.0 + rank)
    optimizer.step()
    return weight.unique().tolist()


def test_weights_on_the_host_go_by_way_of_the_gpu_where_there_is_no_gloo():
    assert succeed(2, step_by_way_of_a_device) == [[-1.5]] * 2


def send_a_gradient_that_is_still_coming(_rank):
    """A SIMULATION of FSDP2's CPU offload before torch 2.13: the hook runs before the copy ends."""
    model, arriving = nn.Linear(4, 1, bias=False), []
    nn.init.zeros_(model.weight)
    fully_shard(model, mesh=init_device_mesh("cpu", (1,)))

    def begin_copy(param):
        arriving.append((param.grad.to_local(), param.grad.to_local().clone()))
        param.grad.to_local().fill_(99)

    def end_copies():
        for target, values in arriving:
            target.copy_(values)

    model.weight.register_post_accumulate_grad_hook(begin_copy)
    optimizer = offloadd.SGD(model.parameters(), lr=1)
    loss = offloadd.DataParallel(model, optimizer)(torch.ones(4)).sum()
    stream = SimpleNamespace(synchronize=end_copies)
    cuda = SimpleNamespace(is_initialized=lambda: True, current_stream=lambda: stream)
    job.torch = SimpleNamespace(**vars(torch) | {"cuda": cuda})
    loss.backward()
    optimizer.step()
    return optimizer.read(model.weight, "master").tolist()


def test_a_gradient_that_fsdp2_copies_to_the_host_has_arrived_when_it_is_sent():
    assert succeed(1, send_a_gradient_that_is_still_coming) == [[[-1] * 4]]
