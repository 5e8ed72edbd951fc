"""What each rank saves of a state that holds DTensors."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch.optim import Optimizer

from ...common.nested import is_plain_row, leaves, map_leaves, map_tensors, spell
from ...distributed.backends.torch.dtensors import is_dtensor, local_part, reduced
from ...distributed.backends.torch.meshes import ranks_of_mesh
from ...distributed.backends.torch.sharding import is_first_replica, offsets_of
from ...distributed.errors import table_by_rank
from ...distributed.exchange.channel import Channel
from ...distributed.models.drift import sample_of
from .host_copy import is_dense, memory_of
from .resume.differences import digest
from .resume.parameters import all_parameters, of_kind
from .stores.sharded import Shard


class Layout:
    """Where the DTensors of a save lie. Every rank builds it, which raises on all if no save can be whole."""

    def __init__(
        self, objects: Mapping[str, Any], states: Mapping[str, Any], channel: Channel, writer: int, tag: str
    ) -> None:
        self._is_writer, self._job_ranks = channel.rank == writer, channel.backend.job_ranks
        self._writers_job_rank = self._job_ranks[writer]
        self._ranks_of = cache(ranks_of_mesh)
        in_states = {f"to_save{spell(keys)}": each for keys, each in leaves(states) if is_dtensor(each)}
        # The gradients are saved too, even where the state has no tensor yet.
        parameters = (each for each in all_parameters(objects).items() if is_dtensor(each[1]))
        dtensors = in_states | {f"to_save{name}": each for name, each in parameters}
        shapes = {name: f"{list(each.shape)} {each.dtype}" for name, each in dtensors.items()}
        if len(set(channel.gather(tag, digest(shapes) if dtensors else None))) > 1:
            raise _unlike_error(channel.gather(tag, shapes))
        self.has_dtensors = bool(dtensors)
        if dtensors:
            self._check_group(dtensors)
            self._warn_if_replicas_differ(objects, in_states, channel, tag)

    def cut(self, tree: Any, name: str, with_ordinary: bool) -> Any:
        """With a `Shard` for each DTensor. Only the writer keeps anything else."""
        places = (keys for keys, _ in leaves(tree, is_plain_row))

        def cut(leaf: Any) -> Any:
            keys = next(places)
            if is_dtensor(leaf):
                leaf = reduced(leaf)
                is_mine = is_first_replica(leaf) and self._writers_job_rank in self._ranks_of(
                    leaf.device_mesh
                )
                offsets, values = (offsets_of(leaf), local_part(leaf)) if is_mine else ((), None)
                return Shard(name + spell(keys), tuple(leaf.shape), leaf.dtype, True, offsets, values)
            if not self._is_writer:
                return None
            if with_ordinary and type(leaf) in (torch.Tensor, torch.nn.Parameter) and is_dense(leaf):
                return Shard(name + spell(keys), tuple(leaf.shape), leaf.dtype, False, (0,) * leaf.ndim, leaf)
            return leaf

        return map_leaves(cut, tree, is_leaf=is_plain_row)

    def gather(self, tree: Any) -> Any:
        """The writer gets each DTensor whole, on the CPU. The others hold one at a time."""
        tied: dict[Any, torch.Tensor] = {}

        def gather(tensor: Any) -> Any:
            if not is_dtensor(tensor):
                return tensor
            whole = tensor.detach().full_tensor()
            return tied.setdefault(memory_of(local_part(tensor)), whole.cpu()) if self._is_writer else None

        return map_tensors(gather, tree)

    def _check_group(self, dtensors: Mapping[str, Any]) -> None:
        for name, dtensor in dtensors.items():
            if outside := sorted(self._ranks_of(dtensor.device_mesh).difference(self._job_ranks)):
                raise ValueError(
                    f"Checkpoint cannot save {name}: rank {outside[0]} holds a part of it, and is not in the "
                    "Checkpoint's group. Leave group= out, and run the Checkpoint on every rank."
                )

    def _warn_if_replicas_differ(
        self, objects: Mapping[str, Any], dtensors: Mapping[str, Any], channel: Channel, tag: str
    ) -> None:
        """Of what several ranks hold with no mesh to say so, only the writer's copy is saved."""
        samples = {
            f"the shard {offsets_of(each)} of {name}": sample_of(local_part(each))
            for name, each in dtensors.items()
            if each.device_mesh.size() < channel.size
        }
        samples |= {name: sample_of(each) for name, each in _ordinary_beside_dtensors(objects)}
        own = {name: digest(each) for name, each in samples.items()}
        seen: dict[str, str] = {}
        for name, text in chain(*(each.items() for each in channel.gather(tag, own))):
            if seen.setdefault(name, text) != text:
                warnings.warn(
                    f"The ranks hold different values in {name}, and no mesh says that they are parts of one "
                    "tensor. Only one is saved, so the others are lost. Make it a DTensor over all ranks, or "
                    "give each set of ranks a Checkpoint with its own group= and folder.",
                    stacklevel=1,
                )
                return


def _ordinary_beside_dtensors(objects: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """Some optimizers keep each rank's share of their state in an ordinary tensor."""
    for place, optimizer in of_kind(objects, Optimizer).items():
        states = (state for parameter, state in optimizer.state.items() if is_dtensor(parameter))
        for keys, value in leaves(list(states)):
            if type(value) is torch.Tensor and value.ndim:
                yield f"the state {keys[-1]!r} of to_save{place}, parameter {keys[0]}", value


def _unlike_error(by_rank: Sequence[Mapping[str, str]]) -> ValueError:
    names = (name for shapes in by_rank for name in shapes)
    name = next((name for name in names if len({shapes.get(name) for shapes in by_rank}) > 1), None)
    problem = "The ranks must have the same DTensors in to_save, in the same order."
    if name is None:
        return ValueError(problem)
    table = table_by_rank({rank: shapes.get(name, "no DTensor") for rank, shapes in enumerate(by_rank)})
    return ValueError(f"{problem} In {name} they have:{table}")
