"""The data set's order, for rows that several ranks have seen."""

from typing import NamedTuple

import numpy as np
import torch

from ...distributed.data.positions import latest_positions
from ...distributed.discovery import GroupLike, channel_of

# What stands for the position of a batch that came from another loader.
_UNKNOWN, _SEEN_BY_LONE_RANK = -1, -2


class Places(NamedTuple):
    """Gives each row its place: where its batch starts in the data set, and the row's number in that batch.

    So a step may drop samples or give several rows for each, and a batch may arrive in several updates.
    """

    batch: range | None = None
    rows_taken: int = 0

    def of_next(self, rows: int, group: GroupLike) -> tuple[torch.Tensor, "Places"]:
        """The (rows, 2) places of an update's rows, and what to ask next time."""
        batch = latest_positions()
        first = self.rows_taken if batch is self.batch else 0
        # More updates than a batch has samples for come from some other data.
        if batch is None or (first and first + rows > len(batch)):
            start = _SEEN_BY_LONE_RANK if channel_of(group).size == 1 else _UNKNOWN
        else:
            start = batch.start
        numbers = torch.arange(first, first + rows, device="cpu")
        return torch.stack([torch.full_like(numbers, start), numbers], 1), Places(batch, first + rows)


def data_set_order(places: torch.Tensor, group: GroupLike, feature: str) -> torch.Tensor:
    """The indices that put the merged rows in order. On one rank that is the order of their arrival."""
    starts, numbers = places.numpy().T
    order = np.lexsort((numbers, starts))
    is_known, has_repeats = starts.min() >= 0, not np.diff(places.numpy()[order], axis=0).any(axis=1).all()
    if is_known and not has_repeats:
        return torch.from_numpy(order)
    if channel_of(group).size == 1 and _UNKNOWN not in starts:
        return torch.from_numpy(np.arange(len(starts)))
    if is_known:
        raise ValueError(
            f"{feature} was given some positions of the data set twice. Reset it between passes."
        )
    raise ValueError(
        f"{feature} needs instep.distributed.eval_loader on several ranks, since no other loader tells where "
        "its samples are in the data set. Update the metric with each batch before the next is loaded: "
        "in one update, or in several with no more than a row for each sample."
    )
