"""The five reported failures of offloading that offloadd was started to end, on their settings.

TEST_FULL_SIZE=1 runs the reported GPT (in bf16) and the real t5-small, which take minutes.
"""

import copy
import json
import os
import re
import tempfile
from pathlib import Path

import offloadd
import pytest
import torch
import torch.distributed as dist
import transformers
from daemons import run, status_bytes, wait_until, watch_peak
from forked import succeed
from offloadd import hf
from reference import STATES, Reference, largest_error, same_bits
from test_sharded import states_of
from torch import nn
from trainers import arguments, counting, gpt2, logged

pytestmark = pytest.mark.usefixtures("ranks_device")
FULL_SIZE = bool(os.environ.get("TEST_FULL_SIZE"))
FP16 = {
    "enabled": True,
    "loss_scale": 0,
    "loss_scale_window": 1000,
    "hysteresis": 2,
    "min_loss_scale": 1,
}
OVERLAP = {"overlap_comm": True, "contiguous_gradients": True}


def buckets(size):
    return {
        "allgather_partitions": True,
        "reduce_scatter": True,
        "allgather_bucket_size": size,
        "reduce_bucket_size": size,
    }


def adam(kind, lr, beta1, decay, **more):
    params = {"lr": lr, "betas": [beta1, 0.999], "eps": 1e-8, "weight_decay": decay, **more}
    return {"type": kind, "params": params}


def warmup(peak, steps):
    params = {"warmup_min_lr": 0, "warmup_max_lr": peak, "warmup_num_steps": steps}
    return {"type": "WarmupLR", "params": params}


def ran_with(model):
    return {param.dtype for param in model.parameters()}, dist.get_world_size()


def copy_masters(reference, twin):
    for param, master in zip(twin.parameters(), reference.masters, strict=True):
        param.data.copy_(master)


ACCUMULATION = {
    "fp16": FP16,
    "zero_optimization": {"stage": 2, "cpu_offload": True, **buckets(1e8), **OVERLAP},
    "optimizer": adam("Adam", 3e-5, 0.9, 0.1, adam_w_mode=True),
    "scheduler": warmup(3e-5, 500),
}


def accumulate(_rank, folder):
    passes = []

    class Recording(hf.Trainer):
        def compute_loss(self, model, inputs, num_items_in_batch=None):
            passes.append((dict(inputs), num_items_in_batch))
            loss = super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
            return loss * (1e6 if len(passes) == 8 else 1 / 16)

    model = gpt2()
    model.idle = nn.Parameter(torch.ones(5))
    settings = {"max_steps": 8, "gradient_accumulation_steps": 3, "per_device_train_batch_size": 2}
    args = arguments(hf, folder, deepspeed=ACCUMULATION, fp16=True, **settings)
    twin = copy.deepcopy(model).to(args.device, torch.float16)
    trainer = Recording(model, args, train_dataset=counting(48))
    trainer.train()

    reference = Reference(twin.parameters(), max_grad_norm=1.0, weight_decay=0.1)
    norms = logged(trainer, "grad_norm")
    assert not norms.pop(2) < torch.inf
    del passes[6:9]
    for step, norm in enumerate(norms):
        sums = {}
        for inputs, tokens in passes[3 * step : 3 * step + 3]:
            twin.zero_grad()
            (twin(**inputs, num_items_in_batch=tokens).loss / 16 * 65536).backward()
            for param in (p for p in twin.parameters() if p.grad is not None):
                sums[param] = sums.get(param, 0) + param.grad.float() / 65536
        rate = 3e-5 * torch.tensor(max(step, 1.0)).log().item() / 6.2146081
        reference.optimizer.param_groups[0]["lr"] = rate
        assert norm == pytest.approx(
            reference.step(list(map(sums.get, twin.parameters()))), rel=1e-4
        )
        copy_masters(reference, twin)
    reference.params = list(model.parameters())
    reference.assert_matches(trainer.optimizer, 1e-3, master_tolerance=1e-4)
    assert (model.idle == 1).all()
    return ran_with(model), trainer.optimizer.last_step.number


def test_accumulation(tmp_path):
    assert succeed(1, accumulate, tmp_path) == [(({torch.float16}, 1), 7)]


ACTIVATIONS = dict.fromkeys(
    ("partition_activations", "contiguous_memory_optimization", "cpu_checkpointing"), True
)
CONVERGENCE = {
    "train_micro_batch_size_per_gpu": 32,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 2, "cpu_offload": True, "reduce_bucket_size": 5e7},
    "activation_checkpointing": ACTIVATIONS,
}
ALONE = {
    "train_batch_size": 32,
    "steps_per_print": 1,
    "wall_clock_breakdown": True,
    "zero_allow_untested_optimizer": False,
    "fp16": {**FP16, "loss_scale": 4096},
}
TWO_RANKS = {
    "gradient_accumulation_steps": 5,
    "steps_per_print": 100,
    "optimizer": {"type": "Adam", "params": {"lr": 1.5e-4, "weight_decay": 0.01}},
    "fp16": FP16,
}


def gpt_of_the_report():
    return gpt2(6, 512) if FULL_SIZE else gpt2(1, 32)


def tokens(step, part):
    starts = torch.randint(62, (32, 1), generator=torch.Generator().manual_seed(10 * step + part))
    return (starts + torch.arange(3)) % 62


def converge(rank, folder):
    model, ranks = gpt_of_the_report(), dist.get_world_size()
    model.gradient_checkpointing_enable({"use_reentrant": ranks == 1})
    board = {"tensorboard": {"enabled": True, "output_path": str(folder), "job_name": "gpt"}}
    config = {**CONVERGENCE, **({**ALONE, **board} if ranks == 1 else TWO_RANKS)}
    if FULL_SIZE:
        config |= {"fp16": {}, "bf16": {"enabled": True}}
    theirs = torch.optim.AdamW(model.parameters(), 1.5e-4) if ranks == 1 else None
    engine = offloadd.initialize(model=model.train(), optimizer=theirs, config=config)[0]
    losses, passes = [], engine.gradient_accumulation_steps()
    while (step := engine.global_steps - engine.skipped_steps) < 200:
        total = 0
        for number in range(passes):
            batch = tokens(step, rank * passes + number).to(engine.device)
            total += engine.backward(engine(batch, labels=batch, use_cache=False).loss).item()
            engine.step()
        losses[step:] = [total / ranks]
    return ran_with(model), losses


@pytest.mark.timeout(3600 if FULL_SIZE else 300)
@pytest.mark.parametrize(("ranks", "parts"), [(1, 1), pytest.param(2, 10, marks=pytest.mark.long)])
def test_convergence(tmp_path, ranks, parts, record_property):
    results = succeed(ranks, converge, tmp_path)
    assert results[0][0] == ({torch.bfloat16 if FULL_SIZE else torch.float16}, ranks)
    ours = torch.tensor([losses for _, losses in results]).sum(0)
    model, expected = gpt_of_the_report(), []
    optimizer = torch.optim.AdamW(model.parameters(), 1.5e-4, weight_decay=0.01)
    for step in range(200):
        batch = torch.cat([tokens(step, part) for part in range(parts)])
        optimizer.zero_grad()
        (loss := model(batch, labels=batch).loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        expected.append(loss.item())
    gap = (ours - torch.tensor(expected)).abs().max().item()
    record_property("losses", (expected[0], expected[-1], ours[-1].item(), gap))
    assert expected[-1] < expected[0] - 0.5
    assert gap < (0.05 if FULL_SIZE else 0.002)


def nvme_config(folder, room):
    place = (
        {"device": "nvme", "nvme_path": str(folder), "pin_memory": False}
        if folder
        else {"device": "cpu"}
    )
    weights = {**place, "buffer_count": 6, "buffer_size": 1e9, "max_in_cpu": room}
    zero = {
        "stage": 3,
        **buckets(5e7),
        **OVERLAP,
        "offload_optimizer": place,
        "offload_param": weights,
    }
    return {
        "train_batch_size": 16,
        "optimizer": adam("Adam", 1e-3, 0.8, 3e-7, adam_w_mode=True),
        "scheduler": warmup(1e-5, 1000),
        "gradient_clipping": 1.0,
        "prescale_gradients": False,
        "fp16": {**FP16, "auto_cast": True, "initial_scale_power": 7},
        "zero_optimization": zero,
    }


def alexnet():
    def stage(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)

    def dense(inputs, outputs):
        return nn.Linear(inputs, outputs), nn.ReLU(inplace=True)

    layers = (*stage(3, 8), *stage(8, 16), nn.Flatten(), *dense(64, 512), *dense(512, 512))
    return nn.Sequential(*layers, nn.Linear(512, 10))


def resident_in(folder):
    maps = Path("/proc/self/smaps").read_text()
    found = re.findall(rf"{folder}/.*\nSize: +(\d+) kB\n(?:.*\n){{2}}Rss: +(\d+)", maps)
    return [(int(size) * 1024, int(resident)) for size, resident in found]


def train_alexnet(_rank, folder, scratch):
    del os.environ["OFFLOADD_ADDRESS"]
    os.environ["TMPDIR"] = scratch
    model = alexnet()
    # The reported 15e6 is a quarter of AlexNet, and this is a quarter of this net.
    engine, optimizer, _, _ = offloadd.initialize(model=model, config=nvme_config(folder, 75_000))
    images, labels = torch.randn(16, 3, 8, 8), torch.arange(16) % 10
    losses = []
    for _ in range(25):
        logits = engine(images.to(engine.device)).float()
        engine.backward(loss := nn.functional.cross_entropy(logits, labels.to(engine.device)))
        engine.step()
        losses.append(loss.item())
    assert resident_in(folder) == ([(2 * 512 * 512, 0)] if folder else [])
    (job,) = json.loads(run("offloadctl", "jobs", "--json").stdout)["jobs"]
    assert (job["shards"][0].get("nvme_bytes", 0) > 12 * 300_000) == bool(folder)
    result = ran_with(model), losses, states_of(optimizer, model)
    engine.destroy()
    return result


def test_nvme(tmp_path):
    results = []
    for folder in (tmp_path / "swap", None):
        with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
            results += succeed(1, train_alexnet, folder, scratch)
            wait_until(lambda scratch=scratch: not list(Path(scratch).glob("offloadd-*/*")))
    (ran, losses, states), in_ram = results
    assert ran == ({torch.float16}, 1)
    assert losses[-1] < losses[0] - 0.003
    assert (losses, same_bits(states, in_ram[2])) == (in_ram[1], True)
    assert list((tmp_path / "swap").iterdir()) == []


def train_in_little_memory(_rank, folder):
    monitor = {"enabled": True, "output_path": str(folder), "job_name": "log"}
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": True}, **buckets(2e4)}
    config = {
        **dict.fromkeys(
            ("gradient_clipping", "train_batch_size", "train_micro_batch_size_per_gpu"), "auto"
        ),
        "tensorboard": monitor,
        "csv_monitor": monitor,
        "bf16": {"enabled": "auto"},
        "fp16": {**FP16, "enabled": "auto", "initial_scale_power": 16},
        "optimizer": adam("AdamW", 3e-5, 0.8, 3e-7),
        "scheduler": warmup(3e-5, 10),
        "zero_optimization": {**zero, "round_robin_gradients": True, "overlap_comm": False},
        "gradient_accumulation_steps": 1,
        "gradient_checkpointing": True,
    }

    def train(model):
        settings = {"max_steps": 3, "per_device_train_batch_size": 1, "bf16": True}
        args = arguments(hf, folder, deepspeed=config, **settings)
        trainer = hf.Trainer(model, args, train_dataset=counting(3))
        trainer.train()
        return trainer

    train(gpt2(1, 512)).optimizer.close()  # Brings in the code.
    watch_peak()
    model = gpt2(12, 512).bfloat16()
    weights, before = sum(param.nbytes for param in model.parameters()), watch_peak()
    trainer = train(model)
    if torch.cuda.is_available():
        beside = torch.cuda.max_memory_allocated() - weights
    else:  # The daemon's slots are mapped here, but are not on the device.
        beside = status_bytes("VmHWM") - before - status_bytes("RssShmem")
    return ran_with(model), weights, beside, trainer.optimizer._core.link.job.settings.bucket_size


def test_gpu_memory(tmp_path, record_property):
    ((ran, weights, beside, bucket),) = succeed(1, train_in_little_memory, tmp_path)
    record_property("peak_over_weights", 1 + beside / weights)
    assert ran == ({torch.bfloat16}, 1)
    assert bucket == 1 << 20, "with the config's 2e4, a step would make 1,900 round trips"
    assert beside < 4 * 2 * bucket + (16 << 20) < weights / 3
    assert (tmp_path / "log" / "Train_Samples_lr.csv").exists()


CHECKPOINT = {
    "fp16": {**FP16, "initial_scale_power": 1},
    "zero_optimization": {
        "stage": 3,
        **dict.fromkeys(("cpu_offload", "cpu_offload_params", "cpu_offload_use_pin_memory"), True),
        **OVERLAP,
        "stage3_max_live_parameters": 1e9,
        "stage3_max_reuse_distance": 1e8,
        "stage3_prefetch_bucket_size": 2e5,
        "stage3_param_persitance_threshold": 1e5,
        "reduce_bucket_size": 3e6,
        "prefetch_bucket_size": 3e6,
        "sub_group_size": 1e6,
    },
    "optimizer": adam("AdamW", 3e-5, 0.8, 3e-7),
    "scheduler": warmup(3e-5, 500),
}


def t5():
    if FULL_SIZE:
        return transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=65, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def translate(_rank, folder, resume):
    model, generated = t5(), []
    data = [{**row, "decoder_input_ids": row["labels"].roll(1)} for row in counting(14, 4)]
    args = arguments(
        hf,
        folder,
        "Seq2SeqTrainingArguments",
        deepspeed=CHECKPOINT,
        **{"max_steps": 5, "per_device_train_batch_size": 2, "label_smoothing_factor": 0.1},
        **{"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2},
        **{"predict_with_generate": True, "generation_max_length": 4},
    )

    def score(prediction):
        generated.append(prediction.predictions.tolist())
        return {}

    trainer = hf.Seq2SeqTrainer(model, args, None, data, data[:3], compute_metrics=score)
    trainer.train(resume and str(folder / "checkpoint-2"))
    trainer.save_model(str(folder / "final"))
    assert trainer.optimizer.last_step.number == 5
    return ran_with(model), generated[-1], states_of(trainer.optimizer, model)


@pytest.mark.timeout(3600 if FULL_SIZE else 300)
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_checkpoint(tmp_path, ranks):
    ran, generated, states = succeed(ranks, translate, tmp_path, False)[0]
    assert ran == ({torch.float16}, ranks)
    assert len(generated) >= 3
    resumed = succeed(ranks, translate, tmp_path, True)[0]
    assert resumed[1] == generated
    assert same_bits(resumed[2], states)
    loaded, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        tmp_path / "final", dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    masters = [master.half().float() for master in states[:: len(STATES)]]
    assert same_bits(loaded.parameters(), masters)
    assert largest_error(masters, t5().half().requires_grad_(False).parameters()) > 0
