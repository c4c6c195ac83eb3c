import os

import pytest
import torch
from daemons import Daemon

torch.set_num_threads(1)  # The models are tiny, and idle OpenMP threads spin.


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU, and is deselected where there is none")
    config.addinivalue_line("markers", "ranks_device: uses a GPU if there is one, by that fixture")


@pytest.hookimpl(tryfirst=True)  # Before -m reads the markers.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "ranks_device" in item.fixturenames:
            item.add_marker(pytest.mark.ranks_device)
    if not torch.cuda.is_available():
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("cuda")])
        items[:] = [item for item in items if not item.get_closest_marker("cuda")]


@pytest.fixture(scope="session", autouse=True)
def daemon(tmp_path_factory):
    """The daemon that optimizers use by default. Ranks that run pytest inherit their parent's."""
    if "TEST_NODES" in os.environ:
        yield None
        return
    flags = ("--listen", "127.0.0.1:0", "--nvme-dir", tmp_path_factory.mktemp("nvme"))
    with Daemon(*flags) as running, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OFFLOADD_ADDRESS", running.address)
        yield running


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def ranks_device(monkeypatch):
    """What forked ranks train on where the product chooses: a GPU if there is one."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setenv("TEST_DEVICE", device)
    return device


@pytest.fixture
def no_group_afterwards():
    """For tests in which an engine starts torch.distributed in this process."""
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
