"""The sharded models of an evaluation, and the ranks that their forward passes tie together."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch.nn import Module

from ..backends.torch import sharded_modules
from ..backends.torch.meshes import axes_of, ranks_of_mesh
from ..discovery import GroupLike, channel_of, job_ranks_of
from ..exchange.channel import Channel


class ShardedModels:
    """Those among some models that are sharded. Building it does not communicate.

    Attributes:
        partners: The ranks of the job with which this one shares out each layer's arithmetic, itself among
            them. Empty without tensor parallelism.
        part: This rank's coordinates among those. Ranks with the same ones compute the same features.
    """

    def __init__(self, models: Iterable[Module]) -> None:
        self.models = list(filter(sharded_modules.needs_all_its_ranks, dict.fromkeys(models)))
        axes = [axis for model in self.models for axis in sharded_modules.tensor_parallel_axes(model)]
        self.partners = frozenset[int]().union(*(axis.ranks for axis in axes))
        self.part = tuple({axis.ranks: axis.place for axis in axes}.values())
        parts = (part for model in self.models for part in sharded_modules.fully_sharded_parts(model))
        self._fully_sharded = list(dict.fromkeys(parts))
        self._reshards = list(map(sharded_modules.prepare_resharding, self._fully_sharded))

    def channel(self, preferred: GroupLike) -> Channel:
        """That of a group with all their ranks: the preferred one, a mesh's own, or else the world."""
        meshes = [mesh for model in self.models for mesh in sharded_modules.meshes_of(model)]
        needed = frozenset[int]().union(*map(ranks_of_mesh, meshes))
        groups = [preferred, *(axis.group for mesh in meshes for axis in axes_of(mesh))]
        return channel_of(next((each for each in groups if needed.issubset(job_ranks_of(each))), None))

    def prepare_for_inference_mode(self) -> None:
        """All their ranks must call it. The first time, it gathers each part in turn, and frees it again."""
        for part in self._fully_sharded:
            sharded_modules.allocate_outside_inference_mode(part)

    @contextmanager
    def resharding(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.reshard()

    def reshard(self) -> None:
        """The root stays gathered after a forward pass, and would miss the optimizer's next step."""
        for reshard in self._reshards:
            reshard()
