"""The main command's script."""

import re
import runpy
import sys

import finetune
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    config = transformers.GPT2Config(vocab_size=384, n_positions=32, n_embd=32, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    (tmp_path / "text").write_text("\ufeffthé quick brown fox\r\n" * 50)
    monkeypatch.chdir(tmp_path)

    def run(*flags):
        given = ["--model=.", "--text=text", "--length=32", "--lr=1e-2", *flags]
        monkeypatch.setattr(sys, "argv", ["finetune", *given])
        runpy.run_path(finetune.__file__, run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("dtype", finetune.DTYPES)
def test_it_learns_a_users_text_as_torch_does(run, device, dtype, tmp_path):
    printed = run("--compare", f"--device={device}", f"--dtype={dtype}", "--output=tuned")
    assert f"compute type: {dtype}" in printed
    first, last = re.search(r"offloadd: loss ([\d.]+) -> ([\d.]+)", printed).groups()
    assert float(last) < float(first) / 4
    assert float(re.search(r"differ by at most ([\d.]+)", printed)[1]) < 0.1
    assert (tmp_path / "loss.png").stat().st_size > 1000
    assert transformers.AutoConfig.from_pretrained("tuned").dtype == finetune.DTYPES[dtype]


def test_it_takes_a_file_whose_weights_are_misaligned(run, tmp_path):
    """As those of distilgpt2 are."""
    path = tmp_path / "model.safetensors"
    data = path.read_bytes()
    size = int.from_bytes(data[:8], "little")
    path.write_bytes((size + 1).to_bytes(8, "little") + data[8:][:size] + b" " + data[8:][size:])
    assert "offloadd: loss" in run("--device=cpu", "--dtype=fp32", "--steps=2")


def test_only_fp16_scales_the_loss():
    for dtype, scale in ((torch.float16, 65536), (torch.bfloat16, 1), (torch.float32, 1)):
        optimizer = finetune.make_optimizer(torch.nn.Linear(2, 2, dtype=dtype), lr=1)
        assert optimizer.scale(torch.ones(())) == scale
        optimizer.close()


def test_a_run_that_diverges_fails_and_saves_nothing(run, tmp_path):
    with pytest.raises(SystemExit, match="the loss is nan"):
        run("--device=cpu", "--dtype=fp16", "--lr=1e6", "--steps=6", "--output=tuned")
    assert not (tmp_path / "tuned").exists()


def test_an_unknown_device_is_refused(run, capsys):
    with pytest.raises(SystemExit):
        run("--device=cuda:99")
    assert "torch cannot use 'cuda:99'" in capsys.readouterr().err


class SimulatedHardware(TorchDispatchMode):
    """Its clock moves only with matrix products, at these GFLOP/s. A rate of 0 is no support."""

    def __init__(self, rates):
        super().__init__()
        self.rates, self.now = dict(zip(finetune.DTYPES.values(), rates, strict=True)), 0.0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func != torch.ops.aten.mm.default:
            return func(*args, **(kwargs or {}))
        if not self.rates[args[0].dtype]:
            raise RuntimeError("not implemented")
        self.now += 2 * len(args[0]) ** 3 / self.rates[args[0].dtype] / 1e9
        return args[0]

    def perf_counter(self):
        return self.now


@pytest.mark.parametrize(
    ("rates", "chosen"),
    [
        pytest.param((0.8, 1, 60), "fp32", id="a CPU with AVX2"),
        pytest.param((35, 4, 70), "fp32", id="AVX-512 without bf16"),
        pytest.param((160, 4, 70), "bf16", id="AVX-512 with bf16"),
        pytest.param((10e3, 90e3, 14e3), "fp16", id="a GPU that emulates bf16"),
        pytest.param((0, 90e3, 14e3), "fp16", id="a GPU that refuses bf16"),
        pytest.param((600e3, 640e3, 50e3), "bf16", id="a GPU with both"),
    ],
)
def test_the_type_is_chosen_by_speed(rates, chosen, monkeypatch, capsys):
    with SimulatedHardware(rates) as hardware:
        monkeypatch.setattr(finetune, "time", hardware)
        assert finetune.choose_dtype("auto", torch.device("cpu")) == chosen
        assert capsys.readouterr().out.startswith(f"compute type: {chosen}")
        if not rates[0]:
            with pytest.raises(ValueError, match="cannot multiply bf16"):
                finetune.choose_dtype("bf16", torch.device("cpu"))
