"""What both loaders do: keep their workers alive, and put batches on the rank's device."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset

from ...common.arguments import check_int
from ...common.nested import map_leaves
from ..discovery import GroupLike, channel_of
from .workers import WorkerStart, holding_sigterm


class RankLoader(DataLoader[Any]):
    def __init__(self, dataset: Dataset[Any], nominal_size: int, group: GroupLike, /, **options: Any) -> None:
        options["worker_init_fn"] = WorkerStart(options.get("worker_init_fn"))
        # Without a generator of its own, every pass would draw from the default one.
        super().__init__(dataset, generator=torch.Generator().manual_seed(0), **options)
        vars(self)["batch_size"] = nominal_size
        self._group = group

    def __iter__(self) -> Iterator[Any]:  # pyright: ignore[reportIncompatibleMethodOverride]
        backend = channel_of(self._group).backend
        with holding_sigterm(self):
            batches = super().__iter__()
        if backend.device.type == "cpu":
            return batches

        def place(batch: Any) -> Any:
            backend.end_step()
            return _placed(batch, backend.device, self.pin_memory)

        return map(place, batches)


def check_options(loader: str, batch_size: int, options: Mapping[str, Any]) -> None:
    check_int("batch_size", batch_size, minimum=1)
    for name in ("shuffle", "sampler", "batch_sampler", "drop_last", "generator", "in_order"):
        if name in options:
            raise TypeError(f"{loader} chooses and orders the samples itself, so it takes no {name}=")


def _placed(batch: Any, device: torch.device, is_pinned: bool) -> Any:
    def place(part: Any) -> Any:
        # A PackedSequence, say, knows which of its tensors must stay on the host.
        if hasattr(part, "to") and not isinstance(part, torch.Tensor):
            return part.to(device)
        # torch also looks into the classes that were registered with it.
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, non_blocking=is_pinned), part)

    return map_leaves(place, batch, is_leaf=lambda part: hasattr(part, "to"))
