"""The `deepspeed` package that `python -m offloadd run` provides, and `offloadd.utils`."""

import functools
import importlib.metadata
import json
import math
import os
import subprocess
import sys

import offloadd
import pytest
import torch
from daemons import ROOT, output_of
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
        (("deepspeed", "--module", "--no_python", "x"), 2, "either"),
        (("--resume", "true"), 2, "--job"),
    ],
)
def test_run_says_what_it_cannot_start(command, status, text):
    result = run(*command)
    assert result.returncode == status
    assert text in result.stderr


def test_the_wheels_hook_finds_the_stand_in_after_a_script_has_replaced_pythonpath():
    script = (
        f"import site, importlib.util as u; site.addsitedir({str(ROOT / 'deploy')!r});"
        "print(u.find_spec('deepspeed').origin)"
    )
    found = run("env", "PYTHONPATH=", sys.executable, "-c", script, "--res").stdout
    assert found.startswith(str(_stand_in.FOLDER))
    assert not output_of(sys.executable, "-c", script).startswith(str(_stand_in.FOLDER))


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
    with pytest.raises(offloadd.ConfigError, match="inner classes"):
        deepspeed.runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3.step = None


def test_what_the_stand_in_lacks_can_be_imported_and_is_refused_when_used():
    succeed(1, use_the_stand_in)


def rebuild_optimizers(_rank):
    sys.path.insert(0, str(_stand_in.FOLDER))
    from accelerate.utils.deepspeed import map_pytorch_optim_to_deepspeed as rebuilt

    params = list(nn.Linear(2, 2).parameters())
    for kind in (torch.optim.AdamW, torch.optim.Adagrad, offloadd.AdamW, offloadd.SGD):
        assert type(rebuilt(kind(params))) is kind
    for kind in (torch.optim.SGD, torch.optim.Adamax):
        with pytest.raises(offloadd.ConfigError, match=f"{kind.__name__}, .*zero_force_ds_cpu"):
            rebuilt(kind(params))
    small = type("AdamW8bit", (torch.optim.Optimizer,), {"__module__": "bitsandbytes.optim"})
    assert rebuilt(small(params, {"lr": 1, "weight_decay": 1})).adam_w_mode
    assert rebuilt(sys.modules["deepspeed"].ops.adam.FusedAdam(params)).adam_w_mode
    with pytest.raises(offloadd.ConfigError, match="silently"):
        rebuilt(type("AdamW", (torch.optim.Optimizer,), {"__module__": "mine"})(params, {"lr": 1}))


def test_accelerate_cannot_turn_the_scripts_optimizer_into_another_kind():
    succeed(1, rebuild_optimizers)


def accumulate_as_accelerate_does(_rank, folder):
    sys.path.insert(0, str(_stand_in.FOLDER))
    os.environ[_stand_in.SETTINGS] = json.dumps({"job": "flags", "nvme": str(folder)})
    import deepspeed

    config = {"train_batch_size": 2, "gradient_accumulation_steps": 2, "steps_per_print": math.inf}
    config |= {"optimizer": {"type": "SGD", "params": {"lr": 1}}, "gradient_clipping": 0}
    engines = [deepspeed.initialize(model=nn.Linear(1, 1), config=config)[0] for _ in range(2)]
    assert [each.config["offloadd"]["job"] for each in engines] == ["flags", "flags-2"]
    engine = engines[0]
    assert engine.config["zero_optimization"]["offload_optimizer"]["nvme_path"] == str(folder)
    before = engine.bias.item()
    for is_boundary in (False, True):
        engine.zero_grad()  # DeepSpeed ignores it, so scripts have it in every pass.
        engine.set_gradient_accumulation_boundary(is_boundary)
        engine.backward(engine(torch.ones(1)))
    engine.step()
    assert engine.bias.item() == pytest.approx(before - 1)
    assert deepspeed.utils.safe_get_full_fp32_param(engine.bias) == engine.bias
    for each in engines:
        each.destroy()


def test_flags_reach_the_config_and_passes_count_without_a_step_between(tmp_path):
    succeed(1, accumulate_as_accelerate_does, tmp_path)


@pytest.mark.parametrize("name", ["checkpoint", "non_reentrant_checkpoint"])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_checkpointing_recomputes_with_the_same_random_numbers(name, needs_gradient):
    layer, calls = nn.Sequential(nn.Linear(8, 8), nn.Dropout()), []

    def function(x, *, scale):
        calls.append(None)
        return (layer(x).square() * scale,)

    def gradient(call):
        torch.manual_seed(0)
        layer.zero_grad()
        call(torch.ones(8, requires_grad=needs_gradient), scale=2).sum().backward()
        return layer[0].weight.grad

    found = gradient(functools.partial(getattr(offloadd.checkpointing, name), function))
    assert len(calls) == 2
    assert torch.equal(found, gradient(lambda x, scale: function(x, scale=scale)[0]))


def test_leaf_modules_are_chosen_by_class_or_by_name():
    model = nn.Sequential(nn.Linear(1, 1), nn.ModuleList([nn.Linear(1, 1)]), nn.ReLU())
    utils = offloadd.utils
    assert utils.set_z3_leaf_modules(model, [nn.ModuleList, "ReLU"]) == [model[1], model[2]]
    assert utils.unset_z3_leaf_modules(model, ["torch.nn.modules.activation.ReLU"]) == [model[2]]
    assert utils.get_z3_leaf_modules(model) == [model[1]]
    assert utils.set_z3_leaf_modules(model, ["Experts"], raise_if_not_found=False) == []
    with pytest.raises(ValueError, match=r"no module .*Experts"):
        utils.set_z3_leaf_modules(model, ["Experts"])
