"""The look for edited weights leaves those on NVMe unread, unless something has written to them."""

import ctypes
import mmap

import offloadd
import pytest
import torch
from offloadd._tensors import file_watch
from torch import nn


def mapped_pages(addresses):
    with open("/proc/self/pagemap", "rb") as pagemap:
        pagemap.seek(addresses.start // mmap.PAGESIZE * 8)
        entries = pagemap.read(len(addresses) // mmap.PAGESIZE * 8)
    return sum(
        entry >> 63 for entry in (ctypes.c_uint64 * (len(entries) // 8)).from_buffer_copy(entries)
    )


@pytest.mark.usefixtures("no_group_afterwards")
def test_a_step_reads_weights_on_nvme_only_after_an_edit(tmp_path):
    on_nvme = {"device": "nvme", "nvme_path": str(tmp_path), "max_in_cpu": 0}
    config = {
        "train_batch_size": 1,
        "gradient_clipping": 0,
        "optimizer": {"type": "SGD", "params": {"lr": 1}},
        "zero_optimization": {"stage": 3, "offload_param": on_nvme},
    }
    model, before = nn.Linear(1 << 16, 1, bias=False), file_watch.all_watches()
    nn.init.zeros_(model.weight)
    engine = offloadd.initialize(model=model, config=config)[0]
    watches = [watch for watch in file_watch.all_watches() if watch not in before]
    if not watches:
        pytest.skip("this file system does not note writes to a mapping")
    handle, pages = engine.optimizer._core.link.job.handle, []
    call = handle.call
    handle.call = lambda name, *rest: (
        call(name, *rest),
        pages.append(mapped_pages(watches[0].addresses)) if name == "step" else None,
    )

    def step(factor):
        engine.backward(engine(torch.ones(1 << 16, device=engine.device)).sum() * factor)
        engine.step()

    step(1)
    step(torch.inf)  # A skipped step writes no weight, so only the look could touch a page.
    assert pages[-1] == 0
    model.weight.data.to_local().data[0, 7] = 5
    step(torch.inf)
    assert pages[-1] > 0
    step(1)
    assert engine.optimizer.read(model.weight, "master")[0, 6:8].tolist() == [-2, 4]
    engine.destroy()
