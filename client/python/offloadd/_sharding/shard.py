"""One rank's rows of a weight, and the whole weight while something uses it."""

import ctypes
import math
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .. import _internals
from .._errors import ConfigError
from .._tensors import released
from .team import Team

_LARGE_BYTES = 1 << 20
_UNREADABLE = (
    "offloadd: at stage 3, a weight's values are not gathered for torch.tensor(weight), for "
    "`other.data = weight.data`, or for a C++ extension: give it weight.full_tensor()"
)


class Shard:
    """Rows are dealt out as torch.chunk does, and a scalar counts as one row.

    A shard is also a target of its own, which is gathered without the rest of its unit.
    """

    def __init__(self, team: Team, name: str, like: torch.Tensor, on_host: bool) -> None:
        """`like` gives the whole weight's shape, dtype and device. The rows start blank."""
        self.team, self.name, self.on_host = team, name, on_host
        self.number = team.agreement.enrol(self)
        self.unit: Any = None
        self.is_blank = True  # Nothing has filled the rows yet.
        # The optimizer's. It takes this rank's rows of each averaged gradient.
        self.receiver: Callable[[torch.Tensor], None] | None = None
        self.trains = False  # As of its last use.
        self.gradient_hook: Any = None  # The handle of ours, on the parameter.
        self.gradient: torch.Tensor | None = None  # This rank's own, until it is reduced.
        self.on_average: Callable[[torch.Tensor], None] = lambda _: None
        self.whole: torch.Tensor | None = None
        self.holders = 0
        self.open_blocks = 0  # Of GatheredParameters.
        self.views: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # A whole copy whose address has been asked for, and the number of meetings until then.
        self.lent: tuple[weakref.ref[torch.Tensor], int] | None = None
        self._clean_version: int | None = None
        self._arrival: Callable[[], None] | None = None  # Waits for the last step's new rows.
        self.is_exposed = False
        self._lay_out(like)

    @property
    def padded(self) -> torch.Tensor:
        """This rank's rows, flat, and equally long on all ranks."""
        self.await_rows()
        return self._padded

    @property
    def local(self) -> torch.Tensor:
        self.await_rows()
        return self._local

    @property
    def local_device(self) -> torch.device:
        return self._padded.device

    def expect_rows(self, arrival: Callable[[], None] | None) -> None:
        """From now on, whatever uses the rows first calls `arrival`."""
        self._arrival = arrival
        if self.is_exposed:
            self.await_rows()

    def await_rows(self) -> None:
        if arrival := self._arrival:
            arrival()
            self._arrival = None

    def expose(self) -> "Shard":
        """For a script that gets the rows' own memory. Nothing would see its next use of that."""
        self.is_exposed = True
        self.team.retainer.drop(self.number)
        return self

    def _lay_out(self, like: torch.Tensor) -> None:
        self.shape, self.dtype, self.device = like.shape, like.dtype, like.device
        rows, self._row_shape = (self.shape or (1,))[0], self.shape[1:]
        each = -(-rows // self.team.size)
        self.first_row = min(each * self.team.rank, rows)
        self._own_rows = min(each, rows - self.first_row)
        width = math.prod(self._row_shape)
        self.part = self.first_row * width, self._own_rows * width
        place = "cpu" if self.on_host else self.device
        with torch.inference_mode(False):
            self._use(torch.empty(max(each * width, 1), dtype=self.dtype, device=place))

    def move_to(self, memory: torch.Tensor, after_use: Callable[[], None] = lambda: None) -> None:
        """Moves the rows. `after_use` may give back the pages of a mapped file."""
        if not self.is_blank:
            memory.copy_(self.padded)
            after_use()
        self._use(memory, after_use)

    def _use(self, memory: torch.Tensor, after_use: Callable[[], None] = lambda: None) -> None:
        self.await_rows()
        self._padded, self.after_use = memory, after_use
        self._local = memory[: self.part[1]].view(self._own_rows, *self._row_shape)
        self.team.retainer.drop(self.number)
        if self.unit:
            self.unit.forget_memory()

    def recast(self, dtype: torch.dtype, device: torch.device, on_host: bool) -> None:
        if (dtype, device, on_host) != (self.dtype, self.device, self.on_host):
            rows, self.on_host = self.local, on_host
            self._lay_out(placeholder(self.shape, dtype, device))
            if not self.is_blank:
                self.local.copy_(rows)

    def copy(self) -> "Shard":
        self.team.await_readers()
        twin = Shard(self.team, self.name, self.placeholder(), self.on_host)
        twin.local.copy_(self.local)
        twin.is_blank = self.is_blank
        self.team.agreement.note_change(twin, "copied")
        return twin

    def placeholder(self) -> torch.Tensor:
        return placeholder(self.shape, self.dtype, self.device)

    def rows_of(self, whole: torch.Tensor) -> torch.Tensor:
        return (whole if whole.dim() else whole[None]).narrow(0, self.first_row, self._own_rows)

    def unflattened(self, flat: torch.Tensor) -> torch.Tensor:
        """The whole weight, from all ranks' padded rows laid end to end."""
        return flat[: self.shape.numel()].view(self.shape)

    def as_dtensor(self) -> torch.Tensor:
        """A DTensor on the meta device that is dealt out in the same way."""
        from torch.distributed import tensor

        like = torch.empty(self.shape or (1,), dtype=self.dtype, device="meta")
        mesh, rows = self.team.mesh(self.device), [tensor.Shard(0)]
        return tensor.DTensor.from_local(
            self.rows_of(like), mesh, rows, shape=like.shape, stride=like.stride()
        )

    @property
    def group(self) -> dist.ProcessGroup:
        return self.team.group

    def subscribe(self, receiver: Callable[[torch.Tensor], None]) -> "_Subscription":
        self.receiver = receiver
        return _Subscription(self, receiver)

    def meet(self, doing: str) -> None:
        self.team.follow_autograd()
        self.team.agreement.meet(doing)

    def check_not_released(self) -> None:
        if not self._padded.untyped_storage().nbytes():
            released.refuse_use()

    def note_filled(self) -> None:
        """For whoever has written to `local`, as all ranks have."""
        self.is_blank, self.lent = False, None
        self.team.retainer.drop(self.number)
        self.after_use()
        self._return_freed_memory()

    def _return_freed_memory(self) -> None:
        """Whole weights leave holes between the rows, which malloc would keep for the process."""
        if self.shape.numel() * self.dtype.itemsize >= _LARGE_BYTES:
            ctypes.CDLL(None).malloc_trim(0)

    def check_fits(self, values: torch.Tensor) -> None:
        if self.receiver and (values.shape, values.dtype) != (self.shape, self.dtype):
            raise ConfigError(
                f"at stage 3, {self.name} cannot change its shape or dtype while an optimizer "
                "trains it: make that change before initialize()"
            )

    def store(self, whole: torch.Tensor) -> None:
        """Takes this rank's rows, in the shape and dtype that `whole` has."""
        if (whole.shape, whole.dtype) != (self.shape, self.dtype):
            self._lay_out(placeholder(whole.shape, whole.dtype, self.device))
        self.local.copy_(self.rows_of(whole.detach()))

    def note_write(self, fingerprint: int = 0) -> None:
        self.is_blank, self.lent = False, None
        self.team.retainer.drop(self.number)
        self.team.prefetcher.drop()
        self.team.agreement.note_change(self, "changed", fingerprint)

    def hold(self, gathered: torch.Tensor | None = None) -> None:
        """Keeps the whole weight until release(). `gathered` is used unless it is held already."""
        if self.whole is None:
            assert gathered is not None
            self.whole, self._clean_version = gathered, _internals.version(gathered)
        self.holders += 1

    def replace_whole(self, values: torch.Tensor) -> torch.Tensor:
        """For an assignment to `.data`, which leaves earlier views as they were."""
        self.check_fits(values)
        with torch.inference_mode(False):
            copies = values.is_inference() or values.storage_offset() != 0
            values = values.detach().to(self.device, copy=bool(copies))
            self.whole, self._clean_version = values.contiguous(), None
        return self.whole

    @property
    def is_changed(self) -> bool:
        return self.whole is not None and _internals.version(self.whole) != self._clean_version

    def note_unseen_change(self) -> None:
        """For a function that writes to the held weight without counting that as a change."""
        self._clean_version = None

    def keep_own_rows(self) -> None:
        """Keeps any such write that nobody has noted. It makes the host wait for no GPU."""
        self.team.retainer.drop(self.number)
        if self.whole is not None and not self.is_changed:
            rows = self.rows_of(self.whole.detach())
            if not self.on_host or not torch.equal(rows.cpu(), self.local):
                self.local.copy_(rows)

    def forget_change(self) -> None:
        """The held weight's change is then lost when its last holder releases it."""
        if self.whole is not None and self.holders == 1:
            self._clean_version = _internals.version(self.whole)

    def write_back(self, compares: bool) -> None:
        """Keeps this rank's rows of a changed weight. `compares`: all ranks must have it equal."""
        if self.whole is not None and self.is_changed:
            self.store(self.whole)
            self._clean_version = _internals.version(self.whole)
            self.note_write(_checksum(self.whole) if compares and self.team.size > 1 else 0)

    def broadcast(self, rank: int) -> None:
        """Takes and keeps the held weight of the rank with that global number. Collective."""
        assert self.whole is not None
        if self.team.size > 1 and self.whole.numel():
            dist.broadcast(bytes_of(self.whole), rank, self.group)
        self._clean_version = None
        self.write_back(compares=False)
        self._return_freed_memory()

    def release(self) -> None:
        """The memory lasts as long as any view of it does, so no view ever dangles."""
        self.holders -= 1
        if not self.holders:
            self.write_back(compares=True)
            self.whole = None

    def gather(self, in_backward: bool) -> list[torch.Tensor]:
        del in_backward
        with torch.inference_mode(False):
            mine = self.padded.to(self.device)
            flat = mine.new_empty(len(mine) * self.team.size)
            gather_into(bytes_of(flat), bytes_of(mine), self.group)
            self.after_use()
            return [self.unflattened(flat)]

    def has_gradients(self) -> list[bool]:
        return [self.gradient is not None and not (self.receiver and self.unit)]

    def take_gradient(self) -> torch.Tensor:
        """Zeros if this rank has not used the weight."""
        gradient, self.gradient = self.gradient, None
        if gradient is None:
            return torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        return gradient.to_dense().to(self.dtype).contiguous()

    def reduce(self, chosen: Sequence[bool]) -> None:
        """For a weight that no engine trains: `.grad` becomes the whole average, as under DDP."""
        del chosen
        gradient = self.take_gradient().detach() / self.team.size
        if self.team.size > 1:
            dist.all_reduce(gradient, group=self.group)
        self.on_average(gradient)


class _Subscription(NamedTuple):
    shard: Shard
    receiver: object

    def remove(self) -> None:
        if self.shard.receiver is self.receiver:
            self.shard.receiver = None


def placeholder(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Has no memory. Code that gets past torch's functions, and reads it, raises an error."""
    with torch.inference_mode(False):
        empty = torch.empty((), dtype=dtype, device=device)
        _internals.forbid_reading(empty, _UNREADABLE)
        return empty.expand(shape)


def begin_gather_into(
    whole: torch.Tensor, mine: torch.Tensor, group: dist.ProcessGroup
) -> list[Any]:
    """Returns what to wait for.

    On a CPU each rank broadcasts its part, since gloo's all-gather makes a second whole copy.
    """
    parts = whole.view(group.size(), -1)
    parts[group.rank()].copy_(mine)
    if group.size() == 1:
        return []
    if whole.is_cuda:
        return [dist.all_gather(list(parts), parts[group.rank()], group, True)]
    pairs = zip(parts, dist.get_process_group_ranks(group), strict=True)
    return [dist.broadcast(part, rank, group, True) for part, rank in pairs]


def gather_into(whole: torch.Tensor, mine: torch.Tensor, group: dist.ProcessGroup) -> None:
    for work in begin_gather_into(whole, mine, group):
        work.wait()


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


def _checksum(tensor: torch.Tensor) -> int:
    held = tensor.cpu()
    return zlib.crc32((ctypes.c_char * held.nbytes).from_address(held.data_ptr()))
