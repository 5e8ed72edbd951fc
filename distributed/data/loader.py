"""What both loaders do: load in seeded workers that stay alive, and put batches on the rank's device."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, IterableDataset

from ...common.arguments import check_int
from ...common.nested import map_leaves
from ..discovery import GroupLike, channel_of, running_backend
from ..exchange.assumptions import Assumption, Claimant
from . import checks, monai
from .shares import Share
from .workers import WorkerStart, protecting_workers

Device = torch.device | str | int | None

logger = logging.getLogger("instep")


class RankLoader(DataLoader[Any]):
    _name: str
    _is_accelerate_prepared = True
    """So that ``accelerator.prepare`` returns it as it is, and does not split a rank's share again."""

    def __init__(
        self,
        dataset: Any,
        nominal_size: int | None,
        /,
        *,
        sharded: bool,
        device: Device,
        group: GroupLike,
        **options: Any,
    ) -> None:
        if not isinstance(sharded, bool):
            raise TypeError(f"sharded must be True or False, got {sharded!r}")
        if is_stream(dataset) and options.get("num_workers", 0) > 1:
            # Without knowing whether the stream splits itself among workers, only one is safe.
            logger.info("%s reads a stream in one worker, and not in %d", self._name, options["num_workers"])
            options["num_workers"] = 1
        options["worker_init_fn"] = WorkerStart(options.get("worker_init_fn"))
        options["collate_fn"] = options.get("collate_fn") or monai.collate_for(dataset)
        # Without a generator of its own, every pass would draw from the default one.
        super().__init__(dataset, generator=torch.Generator().manual_seed(0), **options)
        vars(self)["batch_size"] = nominal_size
        self._is_sharded, self._group = sharded, group
        self._device = None if device is None else torch.device(device)
        self._claimant = Claimant()
        self._facts: dict[Assumption, object] = {checks.sharding(self._name): sharded}

    def _assume(self, facts: Mapping[Assumption, object]) -> None:
        channel_of(self._group).assumptions.state(self._claimant, facts)

    def _new_share(self) -> Share | None:
        """For a pass. Ranks outside the loader's group may be reading the same samples."""
        channel, job = channel_of(self._group), running_backend()
        if job is None or channel.size == job.size:
            return None
        return Share(channel, "" if self._is_sharded else f"{channel.rank} of {list(self._facts.values())}")

    def _load_by_index(self) -> Iterator[Any]:
        with protecting_workers(self):
            return super().__iter__()

    def _load_stream(self, read: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
        """What ``read(stream)`` gives. It runs in the worker, if there is one."""
        names = (
            "num_workers pin_memory timeout worker_init_fn multiprocessing_context prefetch_factor generator"
        )
        options = {name: getattr(self, name) for name in names.split()}
        loader = DataLoader(_Reading(self.dataset, read), None, collate_fn=_as_it_is, **options)
        with protecting_workers(loader):
            return iter(loader)

    def _on_device(self, batch: Any) -> Any:
        backend, device = channel_of(self._group).backend, self._device
        backend.end_step()
        # "cuda" means this rank's GPU.
        if device is None or (device.type == backend.device.type and device.index is None):
            device = backend.device
        if self._device is None and device.type == "cpu":
            return batch
        return _placed(batch, device, self.pin_memory)


def is_stream(dataset: Any) -> bool:
    has_indices = hasattr(type(dataset), "__getitem__")
    return isinstance(dataset, IterableDataset) or (isinstance(dataset, Iterable) and not has_indices)


def check_options(loader: str, dataset: Any, batch_size: int | None, options: Mapping[str, Any]) -> None:
    if batch_size is not None:
        check_int("batch_size", batch_size, minimum=1)
        if isinstance(dataset, DataLoader) and dataset.batch_sampler is not None:
            raise TypeError(f"{loader} makes batches itself, so give it this DataLoader's data set")
    for name in ("shuffle", "sampler", "batch_sampler", "drop_last", "generator", "in_order"):
        if name in options:
            raise TypeError(f"{loader} chooses and orders the samples itself, so it takes no {name}=")


class _Reading(IterableDataset[Any]):
    """Passes attributes on, since a ``worker_init_fn`` takes it for the user's own data set."""

    def __init__(self, stream: Any, read: Callable[[Any], Iterator[Any]]) -> None:
        vars(self).update(_stream=stream, _read=read)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_stream", object()), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._stream, name, value)

    def __iter__(self) -> Iterator[Any]:
        return self._read(self._stream)


def _as_it_is(item: Any) -> Any:
    return item


def _placed(batch: Any, device: torch.device, is_pinned: bool) -> Any:
    def place(part: Any) -> Any:
        # A PackedSequence, say, knows which of its tensors must stay on the host.
        if hasattr(part, "to") and not isinstance(part, torch.Tensor):
            return part.to(device)
        # torch also looks into the classes that were registered with it.
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, non_blocking=is_pinned), part)

    return map_leaves(place, batch, is_leaf=lambda part: hasattr(part, "to"))
