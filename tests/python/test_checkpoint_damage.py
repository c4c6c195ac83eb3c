"""Flips a bit in, and cuts the end from, every file of every kind of checkpoint."""

import json
import random
import shutil

import offloadd
import pytest
import torch
from daemons import run
from forked import succeed
from offloadd import hf
from reference import read_safetensors, same_bits, snapshot
from torch import nn
from trainers import arguments

pytestmark = pytest.mark.usefixtures("ranks_device", "no_group_afterwards")
CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "optimizer": {"type": "Adam", "params": {"lr": 0.1}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 8}},
}


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.layer = nn.Linear(4, 1)
        self.frozen = nn.Parameter(torch.randn(4), requires_grad=False)
        self.register_buffer("shift", torch.randn(4))

    def forward(self, x):
        x = nn.functional.dropout(x * self.frozen + self.shift)
        return {"loss": self.layer(x).square().mean()}


def damages(folder, tries):
    """Damages each file in turn, yields it, and mends it. Tiny files have every bit flipped."""
    luck = random.Random(0)
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        whole = path.read_bytes()
        every = len(whole) < 8 and tries > 1
        bits = range(8 * len(whole)) if every else luck.sample(range(8 * len(whole)), tries)
        ends = range(len(whole)) if every else [luck.randrange(len(whole)), len(whole) - 1, 0]
        flipped = [(int.from_bytes(whole, "little") ^ 1 << bit) for bit in bits]
        versions = [number.to_bytes(len(whole), "little") for number in flipped]
        for damaged in versions + [whole[:end] for end in ends[: None if every else tries]]:
            path.write_bytes(damaged)
            yield path
        path.write_bytes(whole)


def engine_at(steps, seed=0, **config):
    engine = offloadd.initialize(model=Net(seed), config=CONFIG | config)[0]
    advance(engine, steps)
    return engine


def advance(engine, steps):
    for _ in range(steps):
        engine.backward(engine(torch.ones(4, device=engine.device))["loss"])
        engine.step()


def state_of(engine):
    counts = [engine.global_steps, engine.lr_scheduler.last_batch_iteration, *engine.get_lr()]
    others = [engine.frozen.cpu().clone(), engine.shift.cpu().clone(), torch.tensor(counts)]
    return snapshot(engine.optimizer, engine.layer.parameters()) + others


@pytest.mark.parametrize("kind", ["optimizer", "engine", "module"])
def test_a_load_names_any_damaged_file_and_changes_nothing(tmp_path, kind):
    folder, saver, loader = tmp_path / "run", engine_at(2), engine_at(1, seed=1)
    if kind == "optimizer":
        saver.optimizer.save(folder)
    else:
        saver.save_checkpoint(folder, "t10")
        for twin in ("t1", "t11", "t00"):  # What a damaged `latest` would name.
            loader.save_checkpoint(tmp_path / "twins", twin)
            (folder / twin).symlink_to(tmp_path / "twins" / twin)
    before, count = state_of(loader), 0
    for path in damages(folder, 8):
        if kind == "module" and ("/offloadd-0" in str(path) or "manifest" in path.name):
            continue  # The optimizer's files are not read.
        with pytest.raises(offloadd.StorageError) as refusal:  # noqa: PT012
            if kind == "optimizer":
                loader.optimizer.load(folder)
            else:
                loader.load_checkpoint(folder, load_module_only=kind == "module")
        assert str(path) in str(refusal.value)
        assert same_bits(state_of(loader), before)
        count += 1
    assert count >= 44
    if kind == "engine":
        loader.load_checkpoint(folder)
        assert same_bits(state_of(loader), state_of(saver))


def test_a_script_may_point_latest_at_an_earlier_tag(tmp_path):
    engine = engine_at(0)
    for _ in range(2):
        advance(engine, 1)
        engine.save_checkpoint(tmp_path)
    (tmp_path / "latest").write_text("global_step1\n")
    engine.load_checkpoint(tmp_path)
    assert engine.global_steps == 1


def load_on_ranks(rank, folder):
    engine = engine_at(2)
    engine.save_checkpoint(folder)
    advance(engine, 1)
    before = state_of(engine)
    for pattern in ("state-0-0.pt", "state-0-1.pt", "00000.safetensors"):
        (path,) = folder.rglob(pattern)
        whole = path.read_bytes()
        torch.distributed.barrier()
        if rank == 0:
            path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
        with pytest.raises(offloadd.StorageError, match=pattern):
            engine.load_checkpoint(folder)
        assert same_bits(state_of(engine), before)
        if rank == 0:
            path.write_bytes(whole)


def test_damage_that_one_rank_finds_reaches_all(tmp_path):
    succeed(2, load_on_ranks, tmp_path)


def trainer_in(folder, seed=0, **settings):
    settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, **settings}
    args = arguments(hf, folder, learning_rate=0.1, **settings)
    return hf.Trainer(Net(seed), args, train_dataset=[{"x": torch.ones(4)}] * 64)


def weights_of(trainer):
    return [tensor.cpu().clone() for tensor in trainer.model.state_dict().values()]


@pytest.mark.parametrize("only_model", [False, True])
def test_trainer_resumes_exactly_or_names_the_damaged_file(tmp_path, only_model, caplog):
    trainer_in(tmp_path, save_only_model=only_model).train()
    folder = tmp_path / "checkpoint-2"

    def resumed():
        trainer = trainer_in(tmp_path / "other", seed=1, save_strategy="no")
        before = weights_of(trainer)
        try:
            trainer.train(str(folder))
        except offloadd.StorageError as error:
            return str(error), same_bits(weights_of(trainer), before)
        trainer.optimizer.close()
        return None, weights_of(trainer)

    expected, harmless = resumed()[1], set()
    for path in damages(folder, 1):
        error, found = resumed()
        if error:
            assert str(path) in error
            assert found
        else:
            assert same_bits(found, expected)
            assert str(path) in caplog.text
            harmless.add(path.name)
    assert harmless == {"training_args.bin"} | (set() if only_model else {"model.safetensors"})


class Killed(BaseException):
    pass


@pytest.mark.parametrize("where", ["_save_optimizer_and_scheduler", "_save_rng_state", "finish"])
def test_trainer_passes_over_a_torn_checkpoint(tmp_path, where, monkeypatch, caplog):
    calm = trainer_in(tmp_path / "calm", max_steps=6, save_strategy="no")
    calm.train()
    settings = {"max_steps": 6, "save_total_limit": 1}
    first = trainer_in(tmp_path, **settings)
    owner = hf._checkpoints if where == "finish" else first
    write = getattr(owner, where)

    def write_or_die(folder, **named):
        if str(folder).endswith("-4"):
            raise Killed
        write(folder, **named)

    with monkeypatch.context() as patch:
        patch.setattr(owner, where, write_or_die)
        with pytest.raises(Killed):
            first.train()
    with pytest.raises(offloadd.StorageError, match="checkpoint-4' did not finish"):
        trainer_in(tmp_path).train(str(tmp_path / "checkpoint-4"))
    assert "at step 2 " in run("offloadctl", "export", tmp_path, tmp_path / "export").stdout
    by_config = where != "finish"
    config = {"offloadd": {"resume": str(tmp_path)}} if by_config else None
    second = trainer_in(tmp_path, seed=1, deepspeed=config, **settings)
    second.train(None if by_config else True)
    assert "checkpoint-4' is passed over" in caplog.text
    assert same_bits(weights_of(second), weights_of(calm))
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-6"]


def test_trainers_record_of_version_1_is_read(tmp_path, request):
    shutil.copytree(request.path.parent / "data" / "trainer_v1", tmp_path / "checkpoint-2")
    trainer = trainer_in(tmp_path, save_strategy="no")
    trainer.train(True)
    assert (trainer.state.global_step, trainer.optimizer.last_step.number) == (4, 2)


def test_export_takes_the_folders_that_users_have(tmp_path):
    trainer = trainer_in(tmp_path / "trainer")
    trainer.train()
    trainer.model_wrapped.save_checkpoint(tmp_path / "engine", "tag")
    trainer.optimizer.save(tmp_path / "plain" / "step-4")
    expected = {name: p.cpu() for name, p in trainer.model.named_parameters() if p.requires_grad}
    target = tmp_path / "w.safetensors"
    for source in ("engine", "engine/tag", "trainer", "trainer/checkpoint-4", "plain"):
        done = run("offloadctl", "export", tmp_path / source, target, "--json")
        assert json.loads(done.stdout)["step"] == 4, done.stderr
        torch.testing.assert_close(read_safetensors(target), expected, rtol=0, atol=0)
    (tmp_path / "engine" / "latest").write_text("tbg")
    assert "latest'" in run("offloadctl", "export", tmp_path / "engine", target).stderr
    engine_at(0, optimizer=None).save_checkpoint(tmp_path / "teacher")
    assert "model-0" in run("offloadctl", "export", tmp_path / "teacher", target).stderr
