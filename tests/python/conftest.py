import gc
import os

import pytest
import torch
from daemons import Daemon

torch.set_num_threads(1)  # The models are tiny, and idle OpenMP threads spin.


def pytest_addoption(parser):
    parser.addoption("--half", type=int, choices=(1, 2), help="run only every other test")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    def keep(wanted):
        config.hook.pytest_deselected(items=[item for item in items if item not in wanted])
        items[:] = wanted

    for item in items:
        if "ranks_device" in item.fixturenames:
            item.add_marker(pytest.mark.ranks_device)
    yield  # To -m and -k.
    if not torch.cuda.is_available():
        keep([item for item in items if not item.get_closest_marker("cuda")])
    if half := config.getoption("half", None):
        keep(items[half - 1 :: 2])


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would spend 0.3 s on the objects of imported modules.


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
