"""Runs one script on an engine and on plain PyTorch, which takes the batches of all ranks."""

import contextlib
import copy
import os

import cpu_fsdp  # noqa: F401 - here, because forked ranks do not read conftest.py
import offloadd
import torch
import torch.distributed as dist
from offloadd._sharding import GatheredParameters

ADAMW = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}  # A large eps keeps rounding small.
MOMENTS = ("exp_avg", "exp_avg_sq")


def random(*shape, key):
    """`key` is a number, or a tuple of numbers."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(hash(key) % 2**31))


class Plain:
    """`loss_of(model, step, rank)` is the loss of one batch."""

    stage = None

    def __init__(self, model, passes=1, clip=0.0, **_):
        self.model, self._passes, self._clip = model, passes, clip
        self.optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)

    def train(self, loss_of, step):
        """Returns this rank's losses, and the gradient norm."""
        losses, ranks = [], dist.get_world_size()
        for part in range(self._passes):
            for rank in range(ranks):
                loss = loss_of(self.model, step * self._passes + part, rank)
                (loss / ranks / self._passes).backward()
                losses += [loss.item()] * (rank == dist.get_rank())
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self._clip or torch.inf)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return torch.tensor([*losses, norm])

    def backward(self, loss):
        loss.backward()

    def gathered(self, params, modifier_rank=None):
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def restoring(self):
        """Undoes what the block does to the weights."""
        saved = copy.deepcopy(self.model.state_dict())
        yield
        self.model.load_state_dict(saved)

    def is_writer(self, rank):
        return True

    def moment(self, param, name):
        return self.optimizer.state.get(param, {}).get(name, torch.zeros_like(param))

    def state(self):
        found = {}
        for name, param in self.model.named_parameters():
            found[name] = param.detach().clone()
            found |= {f"{name} {each}": self.moment(param, each).clone() for each in MOMENTS}
        return found

    def close(self):
        pass


class Offloaded(Plain):
    def __init__(self, model, passes=1, clip=0.0, stage=3, zero=None):
        self.model, self._passes, self.stage = model, passes, stage
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": passes,
            "gradient_clipping": clip,
            "optimizer": {"type": "AdamW", "params": ADAMW},
            "zero_optimization": {"stage": stage, **(zero or {})},
        }
        self.engine, self.optimizer, _, _ = offloadd.initialize(model=model, config=config)
        self.backward = self.engine.backward

    def train(self, loss_of, step):
        losses = []
        for part in range(self._passes):
            loss = loss_of(self.engine, step * self._passes + part, dist.get_rank())
            losses.append(loss.item())
            self.engine.backward(loss)
            self.engine.step()
        return torch.tensor([*losses, self.engine.get_global_grad_norm()])

    def gathered(self, params, modifier_rank=None):
        return GatheredParameters(params, modifier_rank)

    @contextlib.contextmanager
    def restoring(self):
        folder = f"{os.environ['TEST_FOLDER']}/checkpoint"
        self.engine.save_checkpoint(folder)
        yield
        self.engine.load_checkpoint(folder)

    def is_writer(self, rank):
        """Below stage 3 the block broadcasts nothing, as under DeepSpeed."""
        return self.stage < 3 or dist.get_rank() == rank

    def moment(self, param, name):
        try:
            return self.optimizer.read(param, name)
        except offloadd.ConfigError as error:
            if "frozen" not in str(error):
                raise
            return torch.zeros(param.shape)

    def close(self):
        self.engine.destroy()


def compare(make, script, **settings):
    """`script(run)` returns what it has seen. That, weights and moments must be PyTorch's."""
    found = []
    for kind in (Offloaded, Plain):
        torch.manual_seed(0)
        run = kind(make(), **settings)
        try:
            found.append({"seen": script(run), **run.state()})
        finally:
            run.close()
    torch.testing.assert_close(*found, rtol=1e-3, atol=2e-5)
