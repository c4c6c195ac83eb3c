"""Trainer, with an engine in the place of its optimizer and of DDP."""

import contextlib
import copy
import dataclasses
import logging
import math
import os
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_utils import rotate_checkpoints

from .._engine import checkpoint, checkpoint_folder, launch, optimizers, pickles, pretrained
from .._engine.collectives import gather, settle, together
from .._engine.engine import Engine
from .._engine.initialize import scheduler_of
from .._engine.placement import Placement
from .._errors import ConfigError
from .._parallel.sigterm import SigtermWatch
from .._tensors import shards
from . import _arguments, _checkpoints, _generators, _settings
from ._accelerator import Accelerator
from ._clipping import Clipping

# These only save the GPU's memory or time, which the daemon's AdamW does too.
_ADAMW = [
    "adamw_torch_fused",
    "adamw_apex_fused",
    "adamw_bnb_8bit",
    "adamw_8bit",
    "adamw_torch_4bit",
    "adamw_torch_8bit",
    "paged_adamw_8bit",
    "paged_adamw_32bit",
]
_log = logging.getLogger("offloadd")


@contextlib.contextmanager
def _replacing(owner: object, **attributes: object) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """transformers.Trainer, with its arguments. See docs/deepspeed.md."""

    optimizer: Any
    lr_scheduler: Any
    _arguments_class: Any = _arguments.TrainingArguments

    def __init__(self, model: Any = None, args: Any = None, *others: Any, **named: Any) -> None:
        args = args or self._arguments_class("tmp_trainer")
        _arguments.adopt(args)
        self._config = _settings.config_of(args, quiet=False)
        self._placement: Placement | None = None
        self._engine: Engine | None = None
        self._owns_scheduler = False
        self._first_rates: list[float] = []
        self._resumed = False  # By the config's `offloadd.resume`.
        self._saved_step: int | None = None  # In this run.
        self._sigterm: SigtermWatch | None = None
        # Its own handler would save on each rank at another moment, even inside a step.
        self._saves_on_sigterm = bool(getattr(args, "enable_jit_checkpoint", False))
        with _replacing(args, enable_jit_checkpoint=False):
            super().__init__(model, args, *others, **named)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = Accelerator
        self.accelerator.trainer = weakref.proxy(self)
        self.accelerator.clipping = Clipping()

    def _move_model_to_device(self, model: object, device: object) -> None:
        """The Trainer's own is cast and sharded first, when training or evaluation starts."""
        if model is not getattr(self, "model", model):
            super()._move_model_to_device(model, device)

    def evaluation_loop(self, *arguments: Any, **named: Any) -> Any:
        settle()
        if self._placement is None or self._placement.model is not self.model:
            self._join_ranks()
            together(lambda: self._place().broadcast())
        return super().evaluation_loop(*arguments, **named)

    def _maybe_log_save_evaluate(self, *arguments: Any, **named: Any) -> None:
        control, stops = self.control, self._sigterm and self._sigterm.arrived()
        if stops:
            control.should_evaluate = False  # There may be only seconds left.
            control.should_save = self._saved_step != self.state.global_step
        if control.should_evaluate or control.should_save or control.should_training_stop:
            settle()  # Callbacks follow, which often use the model on one rank alone.
        super()._maybe_log_save_evaluate(*arguments, **named)
        if stops and self._engine:
            self._engine._exit_after_saving(self.args.output_dir)

    def _overrides(self, method: str) -> bool:
        return getattr(getattr(self, method), "__func__", None) is not getattr(Trainer, method)

    def _own_optimizer(self) -> bool:
        given = self.optimizer is not None or self.optimizer_cls_and_kwargs is not None
        return given or self._overrides("create_optimizer")

    def _join_ranks(self) -> None:
        launch.init_distributed("nccl" if self.args.device.type == "cuda" else "gloo")

    def _place(self) -> Placement:
        if self._placement is None or self._placement.model is not self.model:
            if self._engine:  # model_init has made another.
                self._engine.destroy()
                self._engine = None
            self._join_ranks()
            device = self.args.device if self.args.device.type == "cuda" else torch.device("cpu")
            rank_groups = launch.RankGroups.of(None)
            self._placement = together(
                lambda: Placement(self.model, self._config, rank_groups, device)
            )
            if self.args.torch_compile:
                self.model.compile(
                    backend=self.args.torch_compile_backend, mode=self.args.torch_compile_mode
                )
        return self._placement

    def _prepare_input(self, data: Any) -> Any:
        data = super()._prepare_input(data)
        dtype = self._placement.dtype if self._placement else None
        floating = isinstance(data, torch.Tensor) and data.is_floating_point()
        return data.to(dtype) if dtype and floating else data

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> Any:
        if args.optim.value in _ADAMW:
            args = copy.copy(args)
            args.optim = type(args.optim)("adamw_torch")
        return transformers.Trainer.get_optimizer_cls_and_kwargs(args, model)

    def _recipe(self) -> optimizers.Recipe:
        if self._config.optimizer and not self._own_optimizer():
            trainable = [param for param in self.model.parameters() if param.requires_grad]
            return optimizers.from_config(self._config, [{"params": trainable}])
        if self.optimizer is None:
            self.create_optimizer()
        return optimizers.from_caller(self.optimizer)

    def _schedule(self, steps: int) -> None:
        if self.lr_scheduler is None or self._owns_scheduler:
            self.lr_scheduler, self._owns_scheduler = None, True
            for group, rate in zip(self.optimizer.param_groups, self._first_rates, strict=False):
                group["lr"] = rate  # Schedules take their peak from it.
            if self._config.scheduler and not self._overrides("create_scheduler"):
                _settings.fill_schedule(self._config, self.args, steps)
                self.lr_scheduler = scheduler_of(self._config, self.optimizer)
            else:
                self.create_scheduler(steps, self.optimizer)
            self._created_lr_scheduler = False
        elif hasattr(self.lr_scheduler, "optimizer"):
            self.lr_scheduler.optimizer = self.optimizer

    def _start(self, steps: int, folder: str | None) -> Any:
        """Returns what was kept with a live job's last step, if one was resumed."""
        self._config = _settings.config_of(self.args, quiet=True)  # A sweep changes them.
        if (old := self._engine) and old.module is self.model and old.optimizer is self.optimizer:
            self.optimizer.max_grad_norm = max(self._config["gradient_clipping"], 0)
            self._schedule(steps)
            old.lr_scheduler = self.lr_scheduler
            return None
        if old:
            old.destroy()
            self._engine = None
            self.optimizer = None if self.optimizer is old.optimizer else self.optimizer
        own_scheduler = self.lr_scheduler is not None and not self._owns_scheduler
        own_scheduler = own_scheduler or self._overrides("create_scheduler")
        _settings.tell_winners(self._config, self.args, self._own_optimizer(), own_scheduler)
        shards.reshard(self.model)
        recipe = self._recipe()
        placement = self._place()
        accumulates = self.args.gradient_accumulation_steps > 1
        self.optimizer = optimizers.build(recipe, self._config, placement, accumulates)
        self._first_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._schedule(steps)
        engine = self._engine = Engine(placement, self._config, self.optimizer, self.lr_scheduler)
        trainer = weakref.proxy(self)
        engine._host_state = lambda: trainer._live_state()
        kept = engine._start(folder)
        self.optimizer.register_step_pre_hook(lambda *_: trainer._before_update())
        self.optimizer.register_step_post_hook(lambda *_: trainer._after_update())
        self._resumed = engine.global_steps > 0
        return kept

    def _before_update(self) -> None:
        """The stock loop asks for max_grad_norm by calling clip_grad_norm_, as a subclass may."""
        limit = self.accelerator.clipping.limit
        self.optimizer.max_grad_norm = limit if limit < math.inf else 0

    def _after_update(self) -> None:
        self.accelerator.clipping.finish(self.optimizer._last.grad_norm)
        if self._engine:
            self._engine._report()

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **named: Any) -> Any:
        folder = resume_from_checkpoint or None
        self._join_ranks()
        if folder is True:
            folder = self._last_checkpoint(self.args.output_dir)
            if folder is None:
                raise ConfigError(f"there is no whole checkpoint in {self.args.output_dir!r}")
        elif folder is not None:
            together(lambda: _checkpoints.check_own_share(Path(folder)))
        return super().train(folder, *arguments, **named)

    def _last_checkpoint(self, output: str) -> str | None:
        quiet = self.args.process_index > 0
        folder = gather(lambda: _checkpoints.last_in(Path(output), quiet))[0]
        together(lambda: _checkpoints.check_own_share(Path(folder)) if folder else None)
        return folder

    def _watch_for_sigterm(self) -> SigtermWatch | None:
        setting, output = self._config["offloadd.save_on_sigterm"], self.args.output_dir
        if isinstance(setting, str) and os.path.realpath(setting) != os.path.realpath(output):
            raise ConfigError(
                f"offloadd.save_on_sigterm is {setting!r}, but Trainer saves in its output_dir, "
                f"{output!r}: write true"
            )
        return SigtermWatch() if setting or self._saves_on_sigterm else None

    def _inner_training_loop(
        self,
        batch_size: Any = None,
        args: Any = None,
        resume_from_checkpoint: Any = None,
        **named: Any,
    ) -> Any:
        self._train_batch_size, self._resumed, self._saved_step = batch_size, False, None
        self.accelerator.clipping = Clipping()
        folder, setting = resume_from_checkpoint, self._config["offloadd.resume"]
        steps = together(
            lambda: self.set_initial_training_values(args, self.get_train_dataloader())
        )[-1]
        if folder is None and isinstance(setting, str):
            folder = self._last_checkpoint(setting)
        kept = together(lambda: self._start(steps, folder))
        source = self._as_checkpoint(kept) if kept else contextlib.nullcontext(folder)
        # The stock loop calls these again, and a script's own may make new ones every time.
        made = {"create_optimizer": self.optimizer, "create_scheduler": self.lr_scheduler}
        creators = {name: lambda *_, it=it, **__: it for name, it in made.items()}
        self._sigterm = self._watch_for_sigterm()
        with (
            self._sigterm or contextlib.nullcontext(),
            source as folder,
            _replacing(self, **creators),
        ):
            output = super()._inner_training_loop(
                batch_size, args=args, resume_from_checkpoint=folder, **named
            )
        settle()
        return output

    def _live_state(self) -> dict[str, Any]:
        """As a checkpoint would have it after the step that is under way, less the log."""
        state = dataclasses.replace(self.state, log_history=[], stateful_callbacks=[])
        state.global_step += 1
        return {"state": dataclasses.asdict(state), "generators": _generators.capture(self.args)}

    @contextlib.contextmanager
    def _as_checkpoint(self, kept: dict[str, Any]) -> Iterator[str]:
        """Trainer takes its position only from a folder."""
        with tempfile.TemporaryDirectory(prefix="offloadd-live-") as folder:
            state = transformers.TrainerState(**kept["state"])
            state.stateful_callbacks = transformers.TrainerState(
                stateful_callbacks=[
                    callback
                    for callback in [*self.callback_handler.callbacks, self.control]
                    if isinstance(callback, transformers.trainer_callback.ExportableState)
                ]
            ).stateful_callbacks
            state.save_to_json(os.path.join(folder, "trainer_state.json"))
            torch.save(kept["generators"], _generators.file_in(folder, self.args))
            yield folder

    def _is_peft(self) -> bool:
        return bool(getattr(self.model, "peft_config", None))

    def _save_checkpoint(self, model: Any, trial: Any, *arguments: Any, **named: Any) -> None:
        """Older checkpoints are removed, and this one is uploaded, only once it is whole."""
        args, output = self.args, self._get_output_dir(trial=trial)
        folder, leads = (
            Path(output, f"checkpoint-{self.state.global_step}"),
            args.process_index == 0,
        )
        save_checkpoint, save_model, limit = (
            super()._save_checkpoint,
            self.save_model,
            args.save_total_limit,
        )

        def save_model_together(*arguments: Any, **named: Any) -> None:
            together(lambda: save_model(*arguments, **named))
            args.save_total_limit = None  # Only now, since that has saved the arguments too.

        def clear_up() -> None:
            if args.push_to_hub:
                self._push_from_checkpoint(str(folder))
            if args.should_save:
                rotate_checkpoints(
                    output_dir=output,
                    save_total_limit=limit,
                    best_model_checkpoint=self.state.best_model_checkpoint,
                    use_mtime=True,
                )

        self._join_ranks()
        together(lambda: _checkpoints.begin(folder) if leads else None)
        with (
            _replacing(self, save_model=save_model_together, _push_from_checkpoint=lambda _: None),
            _replacing(args, save_total_limit=limit),
        ):
            together(lambda: save_checkpoint(model, trial, *arguments, **named))
        together(lambda: _checkpoints.finish(folder) if leads else None)
        self._saved_step = self.state.global_step
        together(clear_up)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._engine:
            self._engine.save_checkpoint(output_dir, exclude_frozen_parameters=self._is_peft())

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Writes whole weights. With stage 3, all ranks must call it."""
        settle()
        if self._placement is None or not self._placement.sharded:
            return super().save_model(output_dir, _internal_call)  # type: ignore[no-any-return]
        tensors = self._placement.tensors()
        if self._is_peft():  # It saves only adapters, and embeddings that were resized.
            tensors = {
                n: t
                for n, t in tensors.items()
                if ".base_layer." not in n or "embed" in n or "lm_head" in n
            }
        state = self._placement.state_dict(tensors)
        together(lambda: self._save(output_dir, state) if self.args.process_index == 0 else None)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)
        return None

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: object = None) -> None:
        """The weights come with the optimizer's state, once the model is placed."""

    def _load_weights(self, folder: str) -> None:
        placement = self._place()
        if checkpoint_folder.find(folder) and self._engine:
            self._engine.load_checkpoint(folder, load_module_only=True)
            return
        source = together(lambda: pretrained.source_for(self.model, folder, placement.aliases()))
        needed = [name for name, tensor in placement.tensors().items() if tensor.requires_grad]
        placement.fill(source, placement.match(source, repr(folder), needed))

    def _load_best_model(self) -> None:
        folder = self.state.best_model_checkpoint
        together(lambda: _checkpoints.check_own_share(Path(folder)))
        together(lambda: self._load_weights(folder))

    def _load_optimizer_and_scheduler(self, folder: str | None) -> None:
        together(lambda: self._load_training_state(folder))

    def _load_training_state(self, folder: str | None) -> None:
        """Takes a checkpoint of this Trainer, of DeepSpeed's, or of the stock one."""
        if folder is None or self._engine is None:
            return
        if self._resumed:
            pass
        elif checkpoint_folder.find(folder):
            self._engine.load_checkpoint(folder, load_module_strict=not self._is_peft())
        elif (stock := Path(folder, "optimizer.pt")).exists():
            state = pickles.load(stock)[0]
            if self._config.optimizer and len(state["param_groups"]) > len(
                self.optimizer.param_groups
            ):
                raise ConfigError(
                    f"{folder!r} was trained with Trainer's own optimizer, which groups the "
                    'parameters in another way: remove the "optimizer" section from the config'
                )
            self._load_weights(folder)
            self.optimizer.load_state_dict(state)
        else:
            self._load_weights(folder)
            _log.warning(
                "offloadd: %r has no optimizer state, so the moments start at zero", folder
            )
        if (path := Path(folder, "scheduler.pt")).exists():
            state = checkpoint.with_empty_groups(pickles.load(path)[0], self.lr_scheduler)
            self.lr_scheduler.load_state_dict(state)
        self._engine.global_steps = self.state.global_step

    def _load_rng_state(self, folder: str | None) -> None:
        if folder is not None and (path := _generators.file_in(folder, self.args)).exists():
            _generators.restore(pickles.load(path)[0])
        else:
            super()._load_rng_state(folder)

    def _load_scaler(self, checkpoint: object) -> None:
        """The loss scale is the optimizer's."""


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    """transformers.Seq2SeqTrainer, with its arguments."""

    _arguments_class = _arguments.Seq2SeqTrainingArguments
