"""What a Trainer's subclass asks of its accelerator happens, or is refused."""

import offloadd
import pytest
import torch
import transformers
from offloadd import hf
from torch import nn
from trainers import arguments, logged

pytestmark = pytest.mark.usefixtures("ranks_device", "no_group_afterwards")


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return {"loss": (3 * self.first * x + 4 * self.second * x).mean()}


def train(library, folder, after_backward, **settings):
    class Own(library.Trainer):
        def training_step(self, model, *others, **named):
            loss = super().training_step(model, *others, **named)
            after_backward(self.accelerator, model, self.state.global_step)
            return loss

    fixed = {"max_steps": 3, "optim": "sgd", "learning_rate": 1, "lr_scheduler_type": "constant"}
    args = arguments(library, folder, **fixed, **settings, use_cpu=not torch.cuda.is_available())
    trainer = Own(Pair(), args, train_dataset=[{"x": torch.tensor([10.0])}] * 64)
    trainer.train()
    return [param.item() for param in trainer.model.parameters()] + logged(trainer, "grad_norm")


def clip_on_even_steps(accelerator, model, step):
    if accelerator.sync_gradients and step % 2 == 0:
        accelerator.clip_grad_norm_(model.parameters(), 0.5 + 2 * step)


@pytest.mark.parametrize(("limit", "passes"), [(0, 1), (2, 2)])
def test_a_subclass_clips_as_under_the_stock_trainer(tmp_path, limit, passes):
    settings = {"max_grad_norm": limit, "gradient_accumulation_steps": passes}
    stock = train(transformers, tmp_path, clip_on_even_steps, **settings)
    assert train(hf, tmp_path, clip_on_even_steps, **settings) == pytest.approx(stock, rel=1e-5)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda a, m: a.clip_grad_norm_(m.parameters(), 1), "before the step's last backward"),
        (lambda a, m: a.clip_grad_norm_(m.parameters(), 1, torch.inf), "only by their 2-norm"),
        (lambda a, m: a.clip_grad_norm_(m.parameters(), 0), "positive"),
        (lambda a, m: a.clip_grad_norm_(m.first, 1), "all the parameters"),
        (lambda a, m: a.clip_grad_norm_(m.parameters(), torch.inf).item(), "only after"),
        (lambda a, m: a.clip_grad_value_(m.parameters(), 1), "clip_grad_value_ cannot"),
        (lambda a, m: nn.utils.clip_grad_norm_(m.parameters(), 1), "max_grad_norm"),
        (lambda a, m: a.save_state("unused"), "save_checkpoint"),
        (lambda a, m: a.load_state("unused"), "save_checkpoint"),
    ],
)
def test_what_cannot_be_done_is_refused(tmp_path, call, words):
    with pytest.raises(offloadd.ConfigError, match=words):
        train(hf, tmp_path, lambda a, m, _: call(a, m), gradient_accumulation_steps=2)


def test_another_models_gradients_are_clipped_by_torch(tmp_path):
    other = nn.Parameter(torch.zeros(1))
    other.grad = torch.tensor([8.0])
    train(hf, tmp_path, lambda accelerator, *_: accelerator.clip_grad_norm_(other, 2))
    assert other.grad.item() == pytest.approx(2)


def test_a_second_optimizer_is_refused_under_a_loss_scale(tmp_path):
    trainer = hf.Trainer(Pair(), arguments(hf, tmp_path, fp16=True))
    with pytest.raises(offloadd.ConfigError, match="still scaled"):
        trainer.accelerator.prepare(torch.optim.SGD(Pair().parameters()))
