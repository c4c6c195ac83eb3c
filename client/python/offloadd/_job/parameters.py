"""The parameters of a job, and whether the script has moved or edited their weights."""

import ctypes
from collections.abc import Collection, Sequence

import torch
import torch.distributed as dist

from .._errors import ConfigError
from .._library import capi
from .._ranks import peers
from .._ranks.groups import same_ranks
from .._tensors import file_watch, shards
from .._tensors.parts import check_placements
from .binding import Binding, Share, Spec, check
from .handle import Handle
from .replicas import Replicas

Wanted = Sequence[tuple[torch.Tensor, Spec]]


class Parameters:
    """Used on the call thread."""

    def __init__(
        self,
        handle: Handle,
        data_group: dist.ProcessGroup | None,
        sharded: bool,
        replicas: Replicas | None,
    ) -> None:
        self.bindings: dict[int, Binding] = {}  # By the parameter's id, in index order.
        self.replicas = replicas
        self._handle, self._data_group, self._sharded = handle, data_group, sharded
        self._file_versions: dict[file_watch.FileWatch, int] = {}  # After the last step.

    def describe(self, wanted: Wanted) -> tuple[list[Binding], "ctypes.Array[capi.Tensor]"]:
        """Checks new parameters, and describes them to the library. On a mesh it is collective."""
        first, parts = len(self.bindings), None
        try:
            for param, spec in wanted:
                self._check(param, spec)
            every = [*((b.param, b.spec) for b in self.bindings.values()), *wanted]
            shards.check_apart((spec.name, param) for param, spec in every)
            parts = [shards.part_of(p, spec.name) for p, spec in wanted if self._sharded]
        finally:
            divided = self.replicas.divide(parts, first) if self.replicas else None
        shares = divided or [Share(part) for part in parts]
        new = [
            Binding(param, spec, first + i, shares[i] if self._sharded else None)
            for i, (param, spec) in enumerate(wanted)
        ]
        return new, (capi.Tensor * len(new))(*(binding.describe() for binding in new))

    def note_arrival(self, bindings: Collection[Binding] | None = None) -> None:
        """Call after the library has written all weights, other than in a step. Collective."""
        arrived = list(self.bindings.values() if bindings is None else bindings)
        if self.replicas:
            self.replicas.complete(arrived, Binding.flat_weights)
        for binding in arrived:
            binding.copy_out()
        params = [binding.param for binding in arrived]
        shards.drop_gathered(params)
        torch.autograd.graph.increment_version(params)

    def _lies_on_ranks(self, param: torch.Tensor, spec: Spec) -> bool:
        """Whether it is split in a way that the job's ranks can make up."""
        if rows := shards.rows_of(param):
            return self._sharded and not self.replicas and same_ranks(rows.group, self._data_group)
        if not self._sharded or self._data_group is None:
            return not spec.layout
        ranks = set(dist.get_process_group_ranks(self._data_group))
        is_mesh = self.replicas is not None or len(ranks) == 1
        return is_mesh and all(peers.ranks_of(mesh) <= ranks for mesh in peers.meshes_of([param]))

    def _check(self, param: torch.Tensor, spec: Spec) -> None:
        check(param, spec.name)
        if shards.is_dtensor(param):
            check_placements(param, spec.name)
        if not self._lies_on_ranks(param, spec):
            raise ConfigError(
                f"{spec.name!r} is not sharded over the ranks that the optimizer's other "
                "parameters, or its process_group, are: give it an optimizer of its own, or give "
                "this one a process_group with all ranks of its meshes"
            )
        # Megatron's mark.
        is_own = getattr(param, "allreduce", True) is False and not spec.layout
        if self._handle.data_ranks and is_own:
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
                moved = Binding(binding.param, binding.spec, binding.index, binding.share)
                self._handle.call("rebind", moved.index, moved.own(moved.weights).data_ptr())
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
