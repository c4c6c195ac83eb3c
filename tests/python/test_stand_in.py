"""The `deepspeed` package that `python -m offloadd run` provides, and `offloadd.utils`."""

import importlib.metadata
import subprocess
import sys

import offloadd
import pytest
from forked import succeed
from offloadd import _stand_in
from torch import nn


def run(*command):
    return subprocess.run(
        [sys.executable, "-m", "offloadd", "run", *command], text=True, capture_output=True
    )


def test_run_gives_child_interpreters_the_stand_in_and_ends_with_the_commands_status():
    script = (
        "import importlib.metadata as m, importlib.util as u, sys;"
        "print(u.find_spec('deepspeed').origin, m.version('deepspeed'), sys.argv[1]); sys.exit(7)"
    )
    result = run("sh", "-c", '"$0" -c "$1" --help', sys.executable, script)
    origin = _stand_in.FOLDER / "deepspeed" / "__init__.py"
    assert result.stdout == f"{origin} {_stand_in.VERSION} --help\n"
    assert (result.returncode, result.stderr.count("\n")) == (7, 1)


@pytest.mark.parametrize(
    ("command", "status", "text"),
    [
        ((), 2, "COMMAND"),
        (("no-such-program",), 127, "cannot run"),
        (("deepspeed",), 2, "torchrun"),
    ],
)
def test_run_says_what_it_cannot_start(command, status, text):
    result = run(*command)
    assert result.returncode == status
    assert text in result.stderr


def test_without_run_the_real_deepspeed_is_found():
    assert "stand-in" not in importlib.metadata.metadata("deepspeed")["Summary"]


def use_the_stand_in(_rank):
    sys.path.insert(0, str(_stand_in.FOLDER))
    import deepspeed
    from deepspeed.moe.layer import MoE
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

    with deepspeed.zero.Init():
        layer = nn.Linear(2, 3)
    assert (layer.weight.ds_numel, layer.weight.ds_status) == (6, ZeroParamStatus.NOT_AVAILABLE)
    with deepspeed.zero.GatheredParameters(layer.weight):
        assert layer.weight.ds_status == ZeroParamStatus.AVAILABLE
    assert not isinstance(layer, (MoE, deepspeed.PipelineModule, deepspeed.DeepSpeedEngine))
    assert not hasattr(deepspeed, "no_such_name")
    with pytest.raises(offloadd.ConfigError, match=r"deepspeed\.moe\.layer\.MoE: .* no expert"):
        MoE(4, layer)
    with pytest.raises(offloadd.ConfigError, match=r"Trainer .* from offloadd\.hf"):
        assert "WarmupLR" in deepspeed.runtime.lr_schedules.VALID_LR_SCHEDULES


def test_what_the_stand_in_lacks_can_be_imported_and_is_refused_when_used():
    succeed(1, use_the_stand_in)


def test_leaf_modules_are_chosen_by_class_or_by_name():
    model = nn.Sequential(nn.Linear(1, 1), nn.ModuleList([nn.Linear(1, 1)]), nn.ReLU())
    utils = offloadd.utils
    assert utils.set_z3_leaf_modules(model, [nn.ModuleList, "ReLU"]) == [model[1], model[2]]
    assert utils.unset_z3_leaf_modules(model, ["torch.nn.modules.activation.ReLU"]) == [model[2]]
    assert utils.get_z3_leaf_modules(model) == [model[1]]
    assert utils.set_z3_leaf_modules(model, ["Experts"], raise_if_not_found=False) == []
    with pytest.raises(ValueError, match=r"no module .*Experts"):
        utils.set_z3_leaf_modules(model, ["Experts"])
