"""The trainer that kill_loop.py disturbs. It accumulates, clips, skips, saves and rolls back."""

import contextlib
import os
import pickle
import signal
import time
from typing import NamedTuple

import offloadd
import torch
from reference import snapshot
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

SHAPES = [(3_000_001,), (7,), (300, 1001), (1025,), (2_500_000,)]
SAVE_EVERY = 5


class Variant(NamedTuple):
    early: bool = False
    passes: int = 2
    state_format: str = "fp32"
    average_decay: float | None = None
    is_on_mesh: bool = False

    @property
    def ranks(self):
        return 4 if self.is_on_mesh else 2


class Model(nn.Module):
    """Its gradients depend on its weights, and cost little beside the daemon's work."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(shape).bfloat16() for shape in SHAPES)

    def spread(self):
        """Over a mesh of 2 by 2. The weight that only some ranks use stays a plain tensor."""
        mesh, copy, rows = init_device_mesh("cpu", (2, 2)), Replicate(), Shard(0)
        placed = {0: [copy, rows], 1: [copy, copy], 2: [rows, Shard(1)], 4: [rows, rows]}
        for index, placements in placed.items():
            whole = self.weights[index].detach()
            self.weights[index] = distribute_tensor(whole, mesh, placements, src_data_rank=None)

    def forward(self, step, turn, rank):
        """Most steps have about the norm of the last ones, and some have a far larger one."""
        used = [w for i, w in enumerate(self.weights) if i != 3 or step % 3 == rank]
        used = [w.to_local() if isinstance(w, DTensor) else w for w in used]
        factor = 1e-3 * (5 + step % 2 + turn - 3 * rank) * (4 if step % 7 == 5 else 1)
        factor = torch.inf if (step % 11, turn, rank) == (4, 0, 1) else factor
        return sum(Square.apply(w) for w in used) * factor


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weights):
        ctx.save_for_backward(weights)
        return weights.flatten()[0].float()

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0] * grad.item()


class CtrlC:
    """Raises KeyboardInterrupt once inside each block, and drops any that come elsewhere."""

    def __init__(self):
        self._armed = False
        signal.signal(signal.SIGINT, self._handle)

    def _handle(self, *_):
        if self._armed:
            self._armed = False
            raise KeyboardInterrupt

    def run(self, function):
        try:
            self._armed = True
            function()
        finally:
            self._armed = False


class Trainer:
    def __init__(self, rank, address, storage, name, variant, folder):
        torch.manual_seed(0)
        self.rank, self.model, self.checkpoint = rank, Model(), folder / f"{name} checkpoint"
        if variant.is_on_mesh:
            self.model.spread()
        self.optimizer = offloadd.AdamW(
            self.model.named_parameters(),
            lr=0.01,
            state_format=variant.state_format,
            average_decay=variant.average_decay,
            max_grad_norm=1.0,
            storage=storage,
            job=name,
            resume=True,
            address=address,
            loss_scale={"initial": 8, "window": 4, "hysteresis": 1},
        )
        self.wrapped = offloadd.DataParallel(
            self.model, self.optimizer, bucket_size=1_000_000, early_update=variant.early
        )
        self._variant = variant
        self._beat = os.open(folder / "beat", os.O_RDWR | os.O_NONBLOCK)
        self._save_tried = self._saved = None

    def history(self):
        """All that the loop needs comes from the last whole step."""
        extra = self.optimizer.last_step.extra
        return pickle.loads(extra) if extra else []

    def _tell(self, what):
        with contextlib.suppress(BlockingIOError):
            os.write(self._beat, what)

    def advance(self):
        optimizer, history = self.optimizer, self.history()
        step, last = len(history), optimizer.last_step
        if step % SAVE_EVERY == 2 and self._save_tried != step:
            self._save_tried = step
            self._tell(b"s")
            optimizer.save(self.checkpoint)
            self._saved = step
        elif self._saved == step - 1:
            self._saved = None
            self._tell(b"l")
            return optimizer.load(self.checkpoint)
        optimizer.param_groups[0]["lr"] = 3e-4 * 0.97**last.number
        optimizer.zero_grad()
        for turn in range(self._variant.passes):
            optimizer.scale(self.wrapped(step, turn, self.rank % 2)).backward()
        if self._variant.early:  # As a slower backward pass would, this leaves time for forecasts.
            self._tell(b"f")
            time.sleep(0.004 * (step % 4))
        norm = None if step % SAVE_EVERY == 2 else last.grad_norm  # A checkpoint has none.
        optimizer.step(extra=pickle.dumps([*history, (last.number, norm, last.loss_scale)]))
        if optimizer.last_step.early:
            os.write(2, b"stepped early\n")
        return self._tell(b".")


def train(rank, address, storage, name, steps, variant, folder):
    os.dup2(os.open(folder / "trainers.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    ctrl_c = CtrlC()
    (folder / f"ready-{os.getpid()}").touch()
    trainer = Trainer(rank, address, storage, name, variant, folder)
    while len(trainer.history()) < steps:
        try:
            ctrl_c.run(trainer.advance)
        except KeyboardInterrupt:
            os.write(2, b"caught Ctrl-C\n")
        except offloadd.ConfigError as error:  # The other rank has caught one.
            if not any(words in str(error) for words in ("together", "discarded", "cut short")):
                raise
    state = snapshot(trainer.optimizer, trainer.model.parameters())
    state = [values.to_local() if isinstance(values, DTensor) else values for values in state]
    if variant.average_decay:
        state += [trainer.optimizer.read(param, "average") for param in trainer.model.parameters()]
    return state, repr(trainer.history())
