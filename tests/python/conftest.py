import os

import pytest
import torch
from daemons import Daemon

torch.set_num_threads(1)  # The models are tiny, and idle OpenMP threads spin.


@pytest.fixture(scope="session", autouse=True)
def daemon(tmp_path_factory):
    """The daemon that optimizers use by default. Ranks under torchrun inherit their parent's."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        yield None
        return
    flags = ("--listen", "127.0.0.1:0", "--nvme-dir", tmp_path_factory.mktemp("nvme"))
    with Daemon(*flags) as running, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OFFLOADD_ADDRESS", running.address)
        yield running


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
