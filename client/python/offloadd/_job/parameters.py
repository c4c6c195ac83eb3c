"""The parameters of a job, and whether the script has moved or edited their weights."""

import ctypes
from collections.abc import Collection, Sequence

import torch
import torch.distributed as dist

from .._errors import ConfigError
from .._library import capi
from .._ranks.groups import same_ranks
from .._tensors import file_watch, shards
from .binding import Binding, Spec, check
from .handle import Handle

Wanted = Sequence[tuple[torch.Tensor, Spec]]


def weights_arrived(bindings: Collection[Binding]) -> None:
    """Call after the library has written all their weights, other than in a step."""
    for binding in bindings:
        binding.copy_out()
    torch.autograd.graph.increment_version([binding.param for binding in bindings])


class Parameters:
    """Used on the call thread."""

    def __init__(self, handle: Handle, data_group: dist.ProcessGroup | None, sharded: bool) -> None:
        self.bindings: dict[int, Binding] = {}  # By the parameter's id, in index order.
        self._handle, self._data_group, self._sharded = handle, data_group, sharded
        self._file_versions: dict[file_watch.FileWatch, int] = {}  # After the last step.

    def describe(self, wanted: Wanted) -> tuple[list[Binding], "ctypes.Array[capi.Tensor]"]:
        """Checks new parameters, and describes them to the library. It changes nothing."""
        for param, spec in wanted:
            self._check(param, spec)
        every = [*((b.param, b.spec) for b in self.bindings.values()), *wanted]
        shards.check_apart((spec.name, param) for param, spec in every)
        new = [Binding(p, spec, len(self.bindings) + i) for i, (p, spec) in enumerate(wanted)]
        return new, (capi.Tensor * len(new))(*(binding.describe() for binding in new))

    def _check(self, param: torch.Tensor, spec: Spec) -> None:
        check(param, spec.name)
        if bool(spec.part) != self._sharded or (
            spec.part and not same_ranks(shards.group_of(param), self._data_group)
        ):
            raise ConfigError(
                f"{spec.name!r} is not sharded over the ranks that the optimizer's other "
                "parameters, or its process_group, are: give it an optimizer of its own"
            )
        # Megatron's mark.
        if self._handle.data_ranks and getattr(param, "allreduce", True) is False:
            raise ConfigError(
                f"{spec.name!r} is an expert of this rank alone (allreduce = False), but "
                "process_group would average it: split experts over model_parallel_group"
            )
        if spec.device != (device := self._handle.device):
            raise ConfigError(
                f"{spec.name!r} is on {spec.device} and other parameters are on {device}: "
                "use one optimizer for each device"
            )

    def adopt(self, new: list[Binding]) -> None:
        """Call once the library has taken them. Collective."""
        self.bindings.update((id(binding.param), binding) for binding in new)
        # Only now, when the ranks are known to have the same tensors. The master follows as it
        # follows any edit.
        if self._handle.data_ranks and not self._sharded:
            self._handle.data_ranks.broadcast([binding.param for binding in new])

    def follow_moves(self) -> None:
        """Finds parameters whose storage was replaced, and refreshes contiguous copies."""
        for key, binding in self.bindings.items():
            if binding.has_moved() and not binding.has_other_form():
                moved = Binding(binding.param, binding.spec, binding.index)
                self._handle.call("rebind", moved.index, moved.weights.data_ptr())
                self.bindings[key], self._file_versions = moved, {}
            self.bindings[key].copy_in()

    def has_files(self) -> bool:
        """Whether any weights lie in a mapped file that is watched."""
        return any(
            binding.weights.data_ptr() in watch.addresses
            for watch in file_watch.all_watches()
            for binding in self.bindings.values()
        )

    def note_files(self) -> None:
        """Call when weights that lie in mapped files are known to match the master."""
        self._file_versions = {watch: watch.version() for watch in file_watch.all_watches()}

    def forget_files(self) -> None:
        self._file_versions = {}

    def skip_unwritten_files(self) -> None:
        """Spares the library's next look for edits the files that nothing has written to since."""
        for watch, version in self._file_versions.items():
            for binding in self.bindings.values() if watch.version() == version else ():
                if binding.weights.data_ptr() in watch.addresses:
                    self._handle.call("private_skip_scan", binding.index)
