"""DataParallel on one rank. ranks/ has the cases for several."""

import copy
import io
import json
import weakref

import offloadd
import pytest
import torch
from daemons import Daemon
from reference import Gpt, Reference, same_bits, snapshot
from torch import nn


class Dot(nn.Module):
    """Its weight's gradient is its input."""

    def __init__(self, size, dtype=torch.float32):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size, dtype=dtype))

    def forward(self, gradient):
        return (self.weight * gradient).sum()


def wrap(model, bucket_size=None, overlap=True, **settings):
    optimizer = offloadd.AdamW(model.named_parameters(), **settings)
    return offloadd.DataParallel(model, optimizer, bucket_size, overlap), optimizer


@pytest.mark.parametrize("shared", [False, True])
def test_a_gpt_follows_torch_for_200_steps(device, shared):
    model = Gpt(shared=shared).to(device)
    twin = copy.deepcopy(model)
    wrapped, optimizer = wrap(model, 1000, max_grad_norm=1.0)
    theirs = torch.optim.AdamW(twin.parameters())
    for step in range(200):
        loss, expected = (m(Gpt.batch(step, device=device)) for m in (wrapped, twin))
        (loss + expected).backward()
        norm = nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        for stepper in (optimizer, theirs):
            stepper.step()
            stepper.zero_grad()
        assert loss.item() == pytest.approx(expected.item(), rel=2e-3)
        assert optimizer.last_step.grad_norm == pytest.approx(norm.item(), rel=2e-2)
    assert loss < 0.5


def test_512_bf16_passes_are_summed_in_fp32(device):
    model = Dot(10, torch.bfloat16).to(device)
    wrapped, optimizer = wrap(model)
    for _ in range(512):
        with wrapped.no_sync():
            wrapped(1.0).backward()
    optimizer.step()
    assert optimizer.read(model.weight, "exp_avg").tolist() == pytest.approx([51.2] * 10)


def test_no_more_than_one_gradient_is_alive_at_a_time(device):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(12))).to(device)
    seen, peaks = [], []

    def note(param):  # Registered first, so it runs before the gradient is sent.
        seen.append(weakref.ref(param.grad))
        peaks.append(sum(ref().nbytes for ref in seen if ref() is not None))

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(note)
    wrapped, _ = wrap(model, 5000)
    for _ in range(2):
        wrapped(torch.randn(2, 64, device=device)).sum().backward()
    assert (len(peaks), max(peaks)) == (24, 64 * 64 * 4)
    assert all(p.grad.untyped_storage().nbytes() == 4 for p in model.parameters())


@pytest.mark.parametrize(
    "use",
    [
        lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
        lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 1.0),
        lambda model, _: model.weight.grad.data.mul_(0.5),
        lambda model, optimizer: scaler_for(model).step(optimizer),
        lambda model, optimizer: scaler_for(model).unscale_(optimizer),
    ],
)
def test_using_a_sent_gradient_names_the_replacement_and_loses_nothing(device, use):
    model = Dot(4).to(device)
    wrapped, optimizer = wrap(model)
    wrapped(3.0).backward()
    with pytest.raises(offloadd.ConfigError, match=r"max_grad_norm=.*loss_scale="):
        use(model, optimizer)
    optimizer.step()
    assert optimizer.last_step.grad_norm == 6


def scaler_for(model):
    scaler = torch.amp.GradScaler(model.weight.device.type)
    scaler.scale(model.weight.detach())
    return scaler


@pytest.mark.parametrize(
    "clear",
    [
        lambda _, optimizer: optimizer.zero_grad(),
        lambda _, optimizer: optimizer.zero_grad(set_to_none=False),
        lambda model, _: model.zero_grad(),
        lambda model, _: model.zero_grad(set_to_none=False),
    ],
)
def test_zero_grad_forgets_what_was_sent(device, clear):
    model = Dot(4).to(device)
    wrapped, optimizer = wrap(model)
    wrapped(100.0).backward()
    clear(model, optimizer)
    wrapped(3.0).backward()
    optimizer.step()
    assert optimizer.last_step.grad_norm == 6


def test_a_gradient_may_be_dropped_or_replaced_before_the_step(device):
    model = nn.ModuleList(Dot(4) for _ in range(3)).to(device)
    _, optimizer = wrap(model)
    reference = Reference(model.parameters())
    sum(part(3.0) for part in model).backward()
    model[0].weight.grad = None
    model[1].weight.grad = torch.full((4,), 7.0, device=device)
    optimizer.step()
    reference.step([None, torch.full((4,), 7.0), torch.full((4,), 3.0)])
    reference.assert_matches(optimizer)


def test_training_goes_on_after_a_backward_that_raised(device):
    def fail(_):
        raise MemoryError

    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)).to(device)
    twin = copy.deepcopy(model)
    wrapped, optimizer = wrap(model)
    reference = Reference(model.parameters())
    x = torch.randn(4, device=device)
    with model[0].weight.register_hook(fail), pytest.raises(MemoryError):
        wrapped(100 * x).backward()
    model.zero_grad()
    wrapped(x).backward()
    optimizer.step()
    twin(x).backward()
    reference.step([p.grad for p in twin.parameters()])
    reference.assert_matches(optimizer)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    assert b"offloadd" not in file.getvalue()
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "look",
    [
        lambda model: model.state_dict()["weight"].clone(),
        lambda model: model.weight.data.clone(),
        lambda model: torch.cat([model.weight]),
        lambda model: torch.add(torch.zeros(()), other=model.weight),
        lambda model: copy.deepcopy(model).weight,
        lambda model: saved_and_loaded(model).weight,
        lambda model: model.cpu().weight,
        lambda model: next(model.parameters()) * 1,
        lambda model: torch.as_tensor(model.weight, dtype=torch.float64),
        lambda model: torch.vmap(torch.abs)(model.weight),
    ],
)
def test_every_look_at_the_weights_sees_the_new_ones(device, look):
    model = Dot(4_000_000).to(device)
    wrapped, optimizer = wrap(model, lr=0.5, weight_decay=0)
    wrapped(1.0).backward()
    optimizer.step()
    optimizer.zero_grad()
    assert type(next(model.parameters())) is not nn.Parameter, "it should still be in flight"
    seen = look(model)
    assert seen.max().item() == pytest.approx(0.5)
    assert type(seen) in (torch.Tensor, nn.Parameter)
    assert type(model.weight) is nn.Parameter


def test_a_view_taken_before_the_step_sees_the_new_weights(device):
    model = Dot(4_000_000).to(device)
    wrapped, optimizer = wrap(model, lr=0.5, weight_decay=0)
    view = model.weight.detach()[-5:]
    wrapped(1.0).backward()
    optimizer.step()
    assert view.max().item() == pytest.approx(0.5)


class Mixed(nn.Module):
    """Modules that read weights behind the back of module hooks, or keep them non-contiguous."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 2).to(memory_format=torch.channels_last)
        self.attention = nn.MultiheadAttention(4, 2)
        self.rnn = nn.GRU(4, 4)
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(4, 1))

    def forward(self, x):
        x = self.conv(x).flatten(2).mT
        return {"loss": self.head(self.rnn(self.attention(x, x, x)[0])[0]).square().mean()}


@pytest.mark.parametrize("compiled", [None, "inside", "outside"])
def test_overlap_changes_no_bit(device, compiled):
    def train(overlap):
        torch.manual_seed(0)
        model = (Gpt(layers=1) if compiled else Mixed()).to(device)
        inner = torch.compile(model, backend="eager") if compiled == "inside" else model
        wrapped, optimizer = wrap(inner, 64, overlap, lr=0.05)
        call = torch.compile(wrapped, backend="eager") if compiled == "outside" else wrapped
        for step in range(4):
            if compiled:
                call(Gpt.batch(step, device=device)).backward()
            else:
                call(torch.randn(3, 2, 3, 3, device=device))["loss"].backward()
            optimizer.step()
        assert optimizer.last_step.grad_norm > 0
        return snapshot(optimizer, model.parameters())

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert same_bits(train(True), train(False))


def test_state_loaded_before_wrapping_and_layers_unfrozen_after_it_both_train(device):
    model = nn.ModuleList(Dot(4) for _ in range(2)).to(device)
    model[0].requires_grad_(False)
    optimizer, reference = offloadd.AdamW(model.parameters()), Reference(model.parameters())
    model[1](1.0).backward()
    reference.step()
    optimizer.step()
    optimizer.zero_grad()
    model.forward = lambda x: sum(part(x) for part in model)
    wrapped = offloadd.DataParallel(model, optimizer, 16)
    model[0].requires_grad_(True)
    wrapped(2.0).backward()
    optimizer.step()
    reference.step([torch.full((4,), 2.0)] * 2)
    reference.assert_matches(optimizer)


def test_a_refused_accumulator_loses_nothing(device):
    model = Dot(4_000_000).to(device)
    with Daemon("--memory-limit", "105MiB") as daemon:
        wrapped, optimizer = wrap(model, address=daemon.address)
        wrapped(1.0).backward()
        with pytest.raises(offloadd.CapacityError, match="summing gradients"):
            wrapped(5.0).backward()
        optimizer.step()
        assert optimizer.last_step.grad_norm == 2000
        optimizer.close()


def test_a_second_optimizer_takes_over_from_one_that_was_not_closed(device):
    model = Dot(4).to(device)
    wrapped, first = wrap(model)
    wrapped(1.0).backward()
    first.step()
    wrapped, second = wrap(model)
    wrapped(3.0).backward()
    second.step()
    assert second.last_step.grad_norm == 6
    assert first.state_dict()["state"][0]["step"] == 1
    with pytest.raises(offloadd.ConfigError, match="taken over"):
        first.step()


def test_autograd_grad_sends_nothing_and_backward_with_inputs_does(device):
    model = Dot(4).to(device)
    wrapped, optimizer = wrap(model)
    assert torch.autograd.grad(wrapped(9.0), [model.weight])[0].tolist() == [9] * 4
    assert model.weight.grad is None
    wrapped(3.0).backward(inputs=[model.weight])
    torch.autograd.grad(wrapped(9.0), [model.weight])
    optimizer.step()
    assert optimizer.last_step.grad_norm == 6


def test_the_model_may_be_cast_once_its_gradients_are_cleared(device):
    model = Dot(4).to(device)
    wrapped, optimizer = wrap(model)
    wrapped(9.0).backward()
    model.zero_grad()
    model.bfloat16()
    wrapped(3.0).backward()
    optimizer.step()
    assert optimizer.last_step.grad_norm == 6


def test_a_trace_shows_each_stage_of_a_step_in_order(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFLOADD_TRACE", str(tmp_path / "traces"))
    model = torch.nn.Linear(1000, 1000)
    optimizer = offloadd.AdamW(model.named_parameters())
    offloadd.DataParallel(model, optimizer)(torch.ones(1000)).sum().backward()
    optimizer.step()
    optimizer.close()
    (path,) = (tmp_path / "traces").iterdir()
    starts = {e["name"]: e["ts"] for e in json.loads(path.read_text()) if e["ph"] == "X"}
    order = [starts[name] for name in ("send", "deliver", "vote", "commit", "update", "unpack")]
    assert order == sorted(order)


def test_a_strided_weight_and_a_group_that_is_added_later_train_as_without_it():
    def run(wraps):
        torch.manual_seed(0)
        model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        optimizer = offloadd.AdamW([model.weight])
        wrapped = offloadd.DataParallel(model, optimizer) if wraps else model
        for step in range(4):
            wrapped(torch.ones(1, 3, 2, 2)).square().sum().backward()
            optimizer.step()
            model.zero_grad()
            if step == 1:
                optimizer.add_param_group({"params": [model.bias]})
        return [param.detach().clone() for param in model.parameters()]

    assert same_bits(run(True), run(False))
