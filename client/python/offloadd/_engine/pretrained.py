"""How the files of transformers and PEFT differ from their models."""

import contextlib
import gc
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import _sharding
from .._errors import ConfigError
from . import building, weights
from .collectives import meet


def unwrapped(name: str) -> str:
    """As in a state dict, from which torch's checkpoint_wrapper removes itself."""
    return name.replace("_checkpoint_wrapped_module.", "")


def _renamed(name: str, model: Any) -> Iterator[str]:
    """What save_pretrained calls a tensor that it writes unchanged."""
    loading = sys.modules.get("transformers.core_model_loading")
    model = (
        model.get_base_model()
        if hasattr(model, "peft_config") and hasattr(model, "get_base_model")
        else model
    )
    if loading and hasattr(model, "save_pretrained"):
        probe = torch.empty(2, 6, 10, device="meta")
        try:
            saved = loading.revert_weight_conversion(model, {name: probe})
        except Exception:  # It cuts this one up, and the probe does not fit.
            return
        yield from (key for key, value in saved.items() if value is probe)


def _adapters(model: Any) -> list[str]:
    return list(getattr(model, "peft_config", None) or ())


def _in_adapter_files(name: str, model: Any) -> Iterator[str]:
    """PEFT leaves out the adapter's name, and saves all adapters but one in subfolders."""
    adapters = _adapters(model)
    for adapter in adapters:
        key = re.sub(rf"(\.modules_to_save)?\.{re.escape(adapter)}(?=\.|$)", "", name)
        if key == name:
            continue
        key = key.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")
        key = key.replace("prompt_encoder.embedding.weight", "prompt_embeddings")
        yield f"{adapter}/{key}"
        if adapter == "default" or ("default" not in adapters and adapter in _active(model)):
            yield key


def _active(model: Any) -> list[str]:
    """A method in transformers, and a property in PEFT."""
    return list(active() if callable(active := model.active_adapters) else active)


def _spellings(name: str, model: nn.Module) -> Iterator[str]:
    plain = unwrapped(name).replace("_orig_mod.", "")
    yield from (name, plain)
    yield from _in_adapter_files(plain, model)
    base = re.sub(
        r"^base_model\.model\.|base_layer\.|original_module\.|modules_to_save\.\w+\.", "", plain
    )
    prefix = getattr(model, "base_model_prefix", "") + "."
    yield from (base, base.removeprefix(prefix), prefix + base)
    yield from _renamed(base, model)


def key_of(names: Iterable[str], model: nn.Module, source: weights.Source) -> str | None:
    """The source's name for the tensor that has these names in the model."""
    spellings = (spelling for name in names for spelling in _spellings(name, model))
    return next((spelling for spelling in spellings if spelling in source.shapes), None)


class _Converted:
    """What from_pretrained has made of a folder. Of a sharded weight it has this rank's rows."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], is_read_once: bool) -> None:
        """With `is_read_once`, rows are freed as they are read."""
        self.shapes: Mapping[str, tuple[int, ...]] = {n: tuple(t.shape) for n, t in tensors.items()}
        self._is_read_once = is_read_once
        self._held: dict[str, tuple[int, torch.Tensor]] = {}  # The first row, and the rows.
        for name, tensor in tensors.items():
            if shard := _sharding.shard_of(tensor):
                self._held[name] = shard.first_row, shard.local
            else:
                self._held[name] = 0, (tensor if tensor.dim() else tensor[None]).detach()

    def rows(self, name: str, begin: int, end: int) -> torch.Tensor:
        first, rows = self._held.pop(name) if self._is_read_once else self._held[name]
        if begin < first or end > first + len(rows):
            raise ConfigError(f"{name!r} cannot be sharded: load the model with from_pretrained")
        return rows[begin - first : end - first]


def _converted_tensors(
    model: Any, folder: Any, target: building.Target | None
) -> dict[str, torch.Tensor]:
    """Has transformers load a second model, of which each rank keeps the rows that it needs."""
    kind: Any = next(
        c for c in type(model).__mro__ if "FSDP" not in c.__qualname__ + c.__module__.upper()
    )
    loading = building.Loading(target) if target else contextlib.nullcontext()
    meet()
    with loading, torch.device("cpu"):
        loaded, report = kind.from_pretrained(folder, config=model.config, output_loading_info=True)
    state = loaded.state_dict(keep_vars=True)
    return {name: tensor for name, tensor in state.items() if name not in report["missing_keys"]}


def source_for(
    model: Any,
    folder: Any,
    aliases: Mapping[str, list[str]],
    target: building.Target | None,
    is_read_once: bool,
) -> weights.Source:
    """The folder's tensors, as transformers joins them if the model holds several as one.

    `target` says how the model is sharded, if it is. Collective, inside `together`.
    """
    source = weights.Folder(folder, _adapters(model))
    if not hasattr(model, "save_pretrained") or hasattr(model, "peft_config"):
        return source
    lacking = [name for name, names in aliases.items() if key_of(names, model, source) is None]
    if all(list(_renamed(name, model)) for name in lacking):
        return source
    converted = _Converted(_converted_tensors(model, folder, target), is_read_once)
    gc.collect()  # The second model would keep the rows alive.
    return converted


def take_generation_config(model: Any, folder: Any) -> None:
    """As from_pretrained would have, but for the settings that the script has changed."""
    own = getattr(model, "generation_config", None)
    if own is None or not Path(folder, "generation_config.json").exists():
        return
    fresh = vars(type(own).from_model_config(model.config))
    for key, value in vars(type(own).from_pretrained(folder)).items():
        if vars(own).get(key) == fresh.get(key):
            setattr(own, key, value)


def start_adapters(model: Any, source: weights.Source) -> None:
    """Gives LoRA's matrices their first values, if they are meta tensors and in no file."""
    for prefix, module in model.named_modules():
        for adapter in dict(module.named_children()).get("lora_A", ()):
            how = model.peft_config[adapter].init_lora_weights
            matrices = [module.lora_A[adapter].weight, module.lora_B[adapter].weight]
            saved = key_of([f"{prefix}.lora_A.{adapter}.weight"], model, source)
            if matrices[0].is_meta and not saved and how in (True, "gaussian"):
                for matrix in matrices:  # In place: an optimizer may refer to it.
                    real = torch.empty_like(matrix, device="cpu")
                    fresh = nn.Parameter(real, matrix.requires_grad)
                    torch.utils.swap_tensors(matrix, fresh)  # type: ignore[no-untyped-call]
                module.reset_lora_parameters(adapter, how)
