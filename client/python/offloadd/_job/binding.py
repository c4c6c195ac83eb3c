"""How one torch parameter is described to the library."""

import ctypes
import functools
from dataclasses import dataclass

import torch

from .._errors import ConfigError
from .._library import capi
from .._tensors import parts, shards


def check(param: torch.Tensor, name: str) -> None:
    param = shards.local(param)
    if param.dtype not in capi.DTYPES:
        raise ConfigError(
            f"{name!r} is {param.dtype}; offloadd takes float32, bfloat16 and float16"
        )
    if param.layout != torch.strided or type(param.data) is not torch.Tensor:
        raise ConfigError(
            f"{name!r} is a {type(param.data).__name__} or sparse, not a plain tensor"
        )
    if param.device.type not in ("cpu", "cuda"):
        raise ConfigError(f"{name!r} is on {param.device}; offloadd takes cpu and cuda")
    if "\0" in name:
        raise ConfigError(f"the name {name!r} holds a NUL character")


@dataclass(frozen=True)
class Spec:
    """What cannot change while a job is open."""

    name: str
    alias: str
    group: int
    shape: torch.Size
    dtype: torch.dtype
    grad_dtype: torch.dtype
    device: torch.device
    flags: int
    layout: object  # How it is split between the ranks, or None.

    @classmethod
    def of(
        cls,
        param: torch.Tensor,
        name: str,
        alias: str,
        group: int,
        reduce_dtype: torch.dtype | None,
    ) -> "Spec":
        wide = torch.float32 in (reduce_dtype, getattr(param, "grad_dtype", None))
        grad_dtype = torch.float32 if wide else param.dtype
        # Megatron's names.
        flags = capi.SHARDED if getattr(param, "tensor_model_parallel", False) is True else 0
        flags |= capi.DUPLICATE if getattr(param, "shared", False) is True else 0
        flags |= capi.SHARDED if shards.declared_part(param) else 0
        shape, device = shards.shape_of(param), shards.local_device(param)
        layout = shards.layout_of(param)
        return cls(name, alias, group, shape, param.dtype, grad_dtype, device, flags, layout)


@dataclass(frozen=True)
class Share:
    """The elements of a rank's part whose state it has. Replicas take equal stretches in turn."""

    part: parts.Part
    replicas: tuple[int, ...] = ()  # The job's ranks with that part, if there are several.
    replica: int = 0  # This rank's position among them.

    @staticmethod
    def each(size: int, replicas: int) -> int:
        return -(-size // (16 * replicas)) * 16

    @functools.cached_property
    def own(self) -> slice:
        size = self.part.size
        each = self.each(size, len(self.replicas) or 1)
        return slice(min(self.replica * each, size), min((self.replica + 1) * each, size))


def _is_usable(weights: torch.Tensor) -> bool:
    """Weights that lie in a mapped safetensors file may not be aligned to their elements."""
    return weights.is_contiguous() and weights.data_ptr() % weights.element_size() == 0


class Binding:
    """Keeps alive the memory that the library writes: the parameter's, or a contiguous copy."""

    def __init__(self, param: torch.Tensor, spec: Spec, index: int, share: Share | None) -> None:
        """`share` is None unless the job's tensors are sharded."""
        self.param, self.spec, self.index, self.share = param, spec, index, share
        self.shape = param.shape
        if shards.local(param).numel() and not shards.local(param).untyped_storage().nbytes():
            raise ConfigError(
                f"the memory of {spec.name!r} has been freed. If it is a copy that FSDP2 gathered, "
                "call reshard() on the model before taking its parameters"
            )
        self.weights, self.copied = shards.local(param), not _is_usable(shards.local(param))
        if self.copied:
            self.weights = self.weights.clone(memory_format=torch.contiguous_format)
        self._address = self.weights.data_ptr()  # Resizing a storage moves all its views.

    def flat_weights(self) -> torch.Tensor:
        return self.weights.data.view(-1)

    def own(self, local: torch.Tensor) -> torch.Tensor:
        """The library's elements of a contiguous tensor that is like this rank's weights."""
        return local.view(-1)[self.share.own] if self.share and self.share.replicas else local

    def describe(self) -> capi.Tensor:
        spec, begin, count, ranges = self.spec, 0, 0, []
        if share := self.share:
            begin, count = (
                (share.part.first or 0) + share.own.start,
                share.own.stop - share.own.start,
            )
            ranges = share.part.triples() if share.part.first is None else []
        return capi.Tensor(
            name=spec.name.encode(errors="backslashreplace"),
            shape=(ctypes.c_int64 * len(spec.shape))(*spec.shape),
            dimensions=len(spec.shape),
            dtype=capi.DTYPES[spec.dtype],
            grad_dtype=capi.DTYPES[spec.grad_dtype],
            group=spec.group,
            flags=spec.flags,
            weights=self.own(self.weights).data_ptr(),
            alias=spec.alias.encode(),
            part_begin=begin,
            part_count=count,
            part_ranges=(ctypes.c_int64 * len(ranges))(*ranges),
            part_range_count=len(ranges) // 3,
        )

    def has_moved(self) -> bool:
        held = shards.local(self.param) if self.spec.layout else self.param
        if self.copied:
            return _is_usable(held)
        return held.data_ptr() != self._address or not held.is_contiguous()

    def has_other_form(self) -> bool:
        """Whether the script has changed its dtype, shape or device, which no job can follow."""
        held, own = shards.local_as_it_is(self.param), self.weights
        return (held.dtype, held.device, held.shape) != (own.dtype, own.device, own.shape)

    def restore_form(self) -> None:
        """Gives a parameter of another form the weights. It keeps its new dtype and device."""
        held = shards.local(self.param)
        self.param.data = self.weights.to(held.device, held.dtype)

    def round_to_24_bits(self) -> None:
        """As the compact format has rounded the master, from which a resumed run takes them."""
        if self.weights.dtype == torch.float32:
            self.weights.data.view(torch.int32).add_(0x80).bitwise_and_(~0xFF)
            self.copy_out()

    def copy_in(self) -> None:
        if self.copied and not self.has_other_form():
            self.weights.copy_(shards.local(self.param))

    def copy_out(self) -> None:
        if self.copied and not self.has_other_form():
            shards.local_as_it_is(self.param).copy_(self.weights)
