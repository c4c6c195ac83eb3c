"""Takes tiny models of transformers' architectures through stage 3, and compares with PyTorch.

Each is loaded, trained, evaluated, asked to generate, saved and resumed on two ranks. Dropout and
layer drop stay on, with a seed for each rank, so the ranks take different paths.
"""

import argparse
import os
import sys
import tempfile
import traceback
from pathlib import Path

import cpu_fsdp  # noqa: F401
import numpy
import offloadd
import torch
import torch.distributed as dist
from daemons import Daemon
from forked import succeed
from loaders import WAYS, prepare_rank
from tiny_models import ARCHITECTURES

RANKS, STEPS, CLIP = 2, 3, 1.0
# With a smaller eps, Adam would turn the rounding noise in a zero gradient into a whole step.
ADAM = {"lr": 1e-3, "eps": 1e-4, "weight_decay": 0.1}
CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": CLIP,
    "optimizer": {"type": "AdamW", "params": ADAM},
    "zero_optimization": {"stage": 3},
}


def expect_close(what, found, wanted, atol=1e-5, **options):
    found, wanted = (torch.as_tensor(each).detach().cpu() for each in (found, wanted))
    torch.testing.assert_close(
        found, wanted, rtol=1e-4, atol=atol, **options, msg=lambda m: f"{what}: {m}"
    )


def batch_for(architecture, step, rank, device):
    """It also seeds the generators for the pass that follows."""
    numpy.random.seed(seed := step * RANKS + rank)
    batch = architecture.batch(seed)
    return {k: v.to(device) if torch.is_tensor(v) else v for k, v in batch.items()}


def weights_of(model):
    return {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}


def expect_same_weights(what, found, wanted, atol):
    assert found.keys() == wanted.keys(), what
    for name in wanted:
        if atol:
            # 4-bit weights may be packed into a floating dtype, where some bytes read as NaN.
            is_packed = f"{name}.absmax" in wanted
            expect_close(f"{what}, {name}", found[name], wanted[name], atol, equal_nan=is_packed)
        else:
            assert torch.equal(found[name].cpu(), wanted[name].cpu()), f"{what}, {name}"


class Reference:
    """Plain PyTorch in one process, on the batches of all ranks."""

    def __init__(self, architecture, model, device):
        self.architecture, self.device = architecture, device
        self.model = model.to(device).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **ADAM)

    def step(self, step):
        """Returns this rank's loss, and the gradient's norm."""
        losses = [
            self.model(**batch_for(self.architecture, step, rank, self.device)).loss
            for rank in range(RANKS)
        ]
        (sum(losses) / RANKS).backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), CLIP)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return losses[dist.get_rank()], norm


def start(architecture, folder, way):
    model = WAYS[way](architecture.loader, folder)
    assert way == "meta" or all(hasattr(p, "ds_id") for p in model.parameters()), "loaded whole"
    return offloadd.initialize(model=model.train(), config=CONFIG)[0]


def train_step(engine, architecture, step):
    loss = engine(**batch_for(architecture, step, dist.get_rank(), engine.device)).loss
    engine.backward(loss)
    engine.step()
    return loss, engine.get_global_grad_norm()


def expect_same_step(engine, reference, step):
    found, wanted = train_step(engine, reference.architecture, step), reference.step(step)
    expect_close(f"loss of step {step}", found[0], wanted[0])
    expect_close(f"gradient norm of step {step}", float(found[1]), wanted[1])


def expect_same_moments(engine, reference):
    ours = dict(engine.module.named_parameters())
    for name, param in reference.model.named_parameters():
        if state := reference.optimizer.state.get(param):
            found = engine.optimizer.read(ours[name], "exp_avg").reshape(param.shape)
            expect_close(f"first moment of {name}", found, state["exp_avg"], 1e-6)


@torch.no_grad()
def expect_same_outputs(engine, reference, architecture):
    rank, models = dist.get_rank(), (engine.module.eval(), reference.model.eval())
    batch = batch_for(architecture, STEPS, rank, engine.device)
    expect_close("evaluation", engine(**batch).loss, reference.model(**batch).loss)
    if reference.model.can_generate():
        del batch["labels"]
        count = 2 + 2 * rank
        found, wanted = (
            model.generate(**batch, max_new_tokens=count, min_new_tokens=count, do_sample=False)
            for model in models
        )
        assert torch.equal(found, wanted), f"generated {found}, not {wanted}"


def check(name, folder, way):
    architecture = ARCHITECTURES[name]
    if dist.get_rank() == 0:
        architecture.save(folder / "start")
    dist.barrier()
    engine = start(architecture, folder / "start", way)
    stock = architecture.loader.from_pretrained(folder / "start")
    reference = Reference(architecture, stock, engine.device)
    expect_same_weights("loaded", weights_of(engine.module), weights_of(reference.model), 0)

    for step in range(STEPS):
        if step == STEPS - 1:
            engine.save_checkpoint(folder / "checkpoint")
        expect_same_step(engine, reference, step)
    trained = weights_of(engine.module)
    expect_same_weights("trained", trained, weights_of(reference.model), 1e-5)
    expect_same_moments(engine, reference)
    expect_same_outputs(engine, reference, architecture)

    engine.module.save_pretrained(folder / "saved")
    dist.barrier()
    saved = architecture.loader.from_pretrained(folder / "saved")
    unsaved = {name: trained[name] for name in saved._keys_to_ignore_on_save or ()}
    expect_same_weights("saved", weights_of(saved) | unsaved, trained, 0)
    engine.destroy()

    engine = start(architecture, folder / "start", way)
    engine.load_checkpoint(folder / "checkpoint")
    train_step(engine, architecture, STEPS - 1)
    expect_same_weights("resumed", weights_of(engine.module), trained, 0)
    engine.destroy()


def check_in_turn(rank, names, folder, way):
    """Returns how many passed. It stops at a failure, after which the ranks may be out of step."""
    prepare_rank()
    for count, name in enumerate(names):
        try:
            check(name, folder / name, way)
            dist.barrier()
        except Exception:
            print(f"{name} FAILED on rank {rank}\n{traceback.format_exc()}", flush=True)
            return count
        if rank == 0:
            print(f"{name} ({ARCHITECTURES[name].family}) matches", flush=True)
    return len(names)


def sweep(names, way="init"):
    """Returns the names of those that failed."""
    names, failed = list(names), []
    with tempfile.TemporaryDirectory() as folder:
        while names:
            passed = min(succeed(RANKS, check_in_turn, names, Path(folder), way))
            failed += names[passed : passed + 1]
            names = names[passed + 1 :]
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ARCHITECTURES))
    parser.add_argument("--way", choices=WAYS, default="init", help="how to load the models")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(ARCHITECTURES):
        parser.error(f"unknown architectures: {', '.join(sorted(unknown))}")
    names = arguments.names or list(ARCHITECTURES)
    with Daemon() as daemon:
        os.environ["OFFLOADD_ADDRESS"] = daemon.address
        os.environ["TEST_DEVICE"] = "cuda" if torch.cuda.is_available() else "cpu"
        failed = sweep(names, arguments.way)
    print(f"{len(names) - len(failed)} of {len(names)} match PyTorch", *failed, sep="\nfailed: ")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
