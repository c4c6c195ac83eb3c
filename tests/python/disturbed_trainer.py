"""The trainer that kill_loop.py disturbs. It accumulates, clips, skips, saves and rolls back."""

import contextlib
import os
import pickle
import signal

import offloadd
import torch
from reference import snapshot
from torch import nn

SHAPES = [(3_000_001,), (7,), (300, 1001), (1025,), (2_500_000,)]
SAVE_EVERY = 5


class Model(nn.Module):
    """Its gradients depend on its weights, and cost little beside the daemon's work."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(shape).bfloat16() for shape in SHAPES)

    def forward(self, step, turn, rank):
        used = [w for i, w in enumerate(self.weights) if i != 3 or step % 3 == rank]
        factor = (
            torch.inf
            if (step % 11, turn, rank) == (4, 1, 1)
            else 1e-3 * (1 + step % 5 + turn - 3 * rank)
        )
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
    def __init__(self, rank, address, storage, name, folder):
        torch.manual_seed(0)
        self.rank, self.model, self.checkpoint = rank, Model(), folder / f"{name} checkpoint"
        self.optimizer = offloadd.AdamW(
            self.model.named_parameters(),
            lr=0.01,
            max_grad_norm=1.0,
            storage=storage,
            job=name,
            resume=True,
            address=address,
            loss_scale={"initial": 8, "window": 4, "hysteresis": 1},
        )
        self.wrapped = offloadd.DataParallel(self.model, self.optimizer, bucket_size=1_000_000)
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
        optimizer.param_groups[0]["lr"] = 0.01 * 0.97**last.number
        optimizer.zero_grad()
        for turn in range(2):
            optimizer.scale(self.wrapped(step, turn, self.rank)).backward()
        norm = None if step % SAVE_EVERY == 2 else last.grad_norm  # A checkpoint has none.
        optimizer.step(extra=pickle.dumps([*history, (last.number, norm, last.loss_scale)]))
        return self._tell(b".")


def train(rank, address, storage, name, steps, folder):
    os.dup2(os.open(folder / "trainers.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    ctrl_c = CtrlC()
    (folder / f"ready-{os.getpid()}").touch()
    trainer = Trainer(rank, address, storage, name, folder)
    while len(trainer.history()) < steps:
        try:
            ctrl_c.run(trainer.advance)
        except KeyboardInterrupt:
            os.write(2, b"caught Ctrl-C\n")
        except offloadd.ConfigError as error:  # The other rank has caught one.
            if not any(words in str(error) for words in ("together", "discarded", "cut short")):
                raise
    return snapshot(trainer.optimizer, trainer.model.parameters()), repr(trainer.history())
