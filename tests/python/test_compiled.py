"""torch.compile of a whole model."""

import copy
import weakref

import offloadd
import pytest
import torch
from reference import Reference
from torch import nn
from torch.utils.checkpoint import checkpoint

LAYERS, WIDTH = 8, 512


class Net(nn.Module):
    def __init__(self, recomputes):
        super().__init__()
        self.recomputes = recomputes
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))

    def forward(self, x):
        for layer in self.layers:
            x = (
                x
                + (
                    checkpoint(layer, x, use_reentrant=False) if self.recomputes else layer(x)
                ).tanh()
            )
        return x.square().mean()


@pytest.mark.parametrize(("where", "recomputes"), [("inside", True), ("around", False)])
def test_backward_holds_few_gradients_at_once(where, recomputes):
    made = []  # The storage of each large tensor that a backward graph has returned.

    def backward_compiler(graph, _):
        def run(inputs):
            outputs = graph(*inputs)
            large = [t for t in outputs if t is not None and t.numel() == WIDTH * WIDTH]
            made.extend(weakref.ref(t.untyped_storage()) for t in large)
            alive.append(sum(storage() is not None for storage in made))
            return outputs

        run._boxed_call = True
        return run

    from functorch.compile import nop
    from torch._dynamo.backends.common import aot_autograd

    torch.compiler.reset()
    backend, alive = aot_autograd(fw_compiler=nop, bw_compiler=backward_compiler), []
    model = Net(recomputes)
    twin, x = copy.deepcopy(model), torch.randn(2, WIDTH)
    optimizer = offloadd.AdamW(model.parameters(), eps=1e-3)
    reference = Reference(model.parameters(), eps=1e-3)
    if where == "inside":
        model.compile(backend=backend, fullgraph=True)
    wrapped = offloadd.DataParallel(model, optimizer, bucket_size=WIDTH * WIDTH)
    (torch.compile(wrapped, backend=backend) if where == "around" else wrapped)(x).backward()
    optimizer.step()
    assert len(made) == LAYERS
    assert max(alive) <= 2
    twin(x).backward()
    assert optimizer.last_step.grad_norm == pytest.approx(
        reference.step([p.grad for p in twin.parameters()]), rel=1e-5
    )
    reference.assert_matches(optimizer, 1e-4)
