"""Runs the manual's code. See also test_install, test_recipes and test_tutorial."""

import io
import json
import os
import types

import cpu_fsdp  # noqa: F401
import offloadd
import safetensors.torch
import torch
from daemons import NATIVE, output_of
from forked import succeed
from manual import blocks, page
from reference import same_bits


class Model(torch.nn.Linear):
    def __init__(self, dtype=torch.bfloat16):
        super().__init__(8, 8, dtype=dtype)

    def forward(self, batch):
        return types.SimpleNamespace(loss=super().forward(batch.to(self.weight)).square().mean())


def run_block(code, **names):
    names |= {"io": io, "offloadd": offloadd, "torch": torch}
    exec(code, names)
    return names


def train_with_data_parallel(rank):
    code = blocks("pytorch")[0].replace('torch.distributed.init_process_group("nccl")', "")
    model, batch = Model(torch.float32), torch.ones(8) * (rank + 1)
    before = model(batch).loss.item()
    optimizer = run_block(code, model=model, loader=[[batch, batch]] * 5)["optimizer"]
    assert optimizer.last_step.number == 5
    assert model(batch).loss < before
    return [p.detach().clone() for p in model.parameters()]


def test_data_parallel():
    assert same_bits(*succeed(2, train_with_data_parallel))


def test_accumulating_on_the_device():
    model, code = Model(), blocks("busy-gpu")[0]
    optimizer = offloadd.AdamW(model.parameters())
    run_block(code, model=model, optimizer=optimizer, loader=[{"batch": torch.ones(8)}] * 2)
    assert optimizer.last_step.number == 2


def test_the_moving_average():
    model, batch = Model(torch.float32), {"batch": torch.ones(8)}
    first = model(**batch).loss
    names = run_block(blocks("state-formats")[1], model=model, loader=[batch] * 5)
    assert model(**batch).loss < names["loss"] < first


def write_on_one_rank(_rank, folder):
    os.chdir(folder)
    return run_block(blocks("stage3")[0])["model"].weight.full_tensor()


def test_gathered_parameters(tmp_path):
    config = {"train_batch_size": 2, "zero_optimization": {"stage": 3}}
    (tmp_path / "ds_config.json").write_text(json.dumps(config))
    assert not any(weight.any() for weight in succeed(2, write_on_one_rank, tmp_path))


def test_loss_scaling():
    model = Model(torch.float16)
    loss = model(torch.ones(8)).loss.float() / 64
    [plain] = torch.autograd.grad(loss, model.bias, retain_graph=True)
    run_block(blocks("pytorch")[1], model=model, loss=loss)["optimizer"].close()
    torch.testing.assert_close(model.bias.grad.float() / 65536, plain.float(), rtol=0.01, atol=1e-6)


def test_saving_on_ctrl_c(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = Model()
    optimizer = offloadd.AdamW(model.named_parameters())

    def loader():
        yield {"batch": torch.ones(8)}
        raise KeyboardInterrupt

    wrapped = offloadd.DataParallel(model, optimizer)
    run_block(blocks("guarantees")[0], loader=loader(), wrapped=wrapped, optimizer=optimizer)
    resumed = offloadd.AdamW(Model().named_parameters(), resume="run/interrupted")
    assert resumed.last_step.number == 1


def test_resuming_with_a_scheduler_then_saving_and_exporting(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, make, restore = blocks("guarantees")

    def start():
        model = Model()
        optimizer = run_block(make, model=model)["optimizer"]
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        run_block(restore, optimizer=optimizer, scheduler=scheduler)
        return model, optimizer, scheduler

    model, optimizer, scheduler = start()
    for _ in range(3):
        model(torch.ones(8)).loss.backward()
        torch.save({"scheduler": scheduler.state_dict()}, extra := io.BytesIO())
        optimizer.step(extra=extra.getvalue())
        scheduler.step()
    resumed, optimizer, _ = start()
    assert optimizer.param_groups[0]["lr"] == 1e-3 / 8
    assert same_bits(resumed.parameters(), model.parameters())

    run_block(blocks("checkpoints")[0], optimizer=optimizer)
    path = f"{NATIVE}:{os.environ['PATH']}"
    output_of("sh", "-ec", blocks("checkpoints", "sh")[0], env=os.environ | {"PATH": path})
    assert same_bits([safetensors.torch.load_file("model/model.safetensors")["bias"]], [model.bias])
    master = safetensors.torch.load_file("w.safetensors")["weight"]
    assert same_bits([master], [optimizer.read(resumed.weight, "master")])
    optimizer.close()


def test_the_sizing_table_is_what_plan_says(daemon):
    def plan(size, *flags):
        return daemon.ask("plan", size, "--ranks=8", "--memory=2TiB", *flags)

    for size in ("7B", "13B", "70B"):
        in_ram, on_nvme = plan(size), plan(size, "--storage=nvme")
        figures = [
            *(in_ram["ram_bytes"], plan(size, "--accumulate")["ram_bytes"]),
            *(on_nvme["ram_bytes"], on_nvme["nvme_bytes"]),
            *(in_ram["gpu_bytes"], plan(size, "--sharded")["gpu_bytes"]),
        ]
        cells = [f"{n / 2**30:,.{int(n < 10 << 30)}f}" for n in figures]
        assert f"| {size} | {' | '.join(cells)} |" in page("sizing")
