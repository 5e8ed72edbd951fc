"""Each row's index, where no column gives it."""

from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SequentialSampler

_GIVE_INDEX = 'Give it a column named "index", with the position of each sample in the data set.'


class Numbering(NamedTuple):
    """Takes indices from the positions of `eval_loader`. Without those, a lone rank counts its rows.

    Attributes:
        batch: The positions of the latest batch that gave rows.
        due: Those of them that are still to come, since a batch may arrive in several updates.
        counted: How many rows came without positions.
    """

    batch: range | None = None
    due: range = range(0)
    counted: int = 0

    def by_count(self, rows: int, ranks: int) -> tuple[np.ndarray, "Numbering"]:
        """The indices of an update's rows, and what to ask next time."""
        if ranks > 1:
            raise ValueError(
                "Predictions cannot tell where these samples are in the data set. On several ranks only "
                "instep.distributed.eval_loader tells that: without sharded=True, and if each batch is used "
                f"before the next is loaded. {_GIVE_INDEX}"
            )
        if self.batch is not None:
            raise _mixed_sources()
        return np.arange(self.counted, self.counted + rows), self._replace(counted=self.counted + rows)

    def by_position(self, rows: int, batch: range, own: range) -> tuple[np.ndarray, "Numbering"]:
        """``own`` is the part of the batch that this rank reports."""
        if self.counted:
            raise _mixed_sources()
        if batch is not self.batch:
            self.check_batch_is_whole()
        due = self.due if batch is self.batch else own
        if rows > len(due):
            raise _wrong_number("more", batch)
        return np.arange(due.start, due.start + rows), Numbering(batch, due[rows:])

    def check_batch_is_whole(self) -> None:
        if self.batch is not None and self.due:
            raise _wrong_number("fewer", self.batch)

    def doubt(self, loader: Any, steps: int) -> str | None:
        """Why counting may not have given positions in the data set, after that many steps."""
        if not (self.counted and isinstance(loader, DataLoader)):
            return None
        if not _is_in_order(loader):
            cause = "the loader may not keep the data set's order"
        elif (samples := _samples_in(loader, steps)) not in (None, self.counted):
            cause = f"{samples} samples gave {self.counted} rows"
        else:
            return None
        return f"The index of Predictions only counts the rows, and {cause}. {_GIVE_INDEX}"


def _is_in_order(loader: DataLoader[Any]) -> bool:
    if isinstance(loader.dataset, IterableDataset):
        return loader.num_workers <= 1
    batches = loader.batch_sampler
    sampler = loader.sampler if batches is None else getattr(batches, "sampler", None)
    if isinstance(sampler, DistributedSampler):
        return sampler.num_replicas == 1 and not sampler.shuffle
    return isinstance(sampler, SequentialSampler)


def _samples_in(loader: DataLoader[Any], steps: int) -> int | None:
    if loader.batch_size is None or isinstance(loader.dataset, IterableDataset):
        return None
    return min(steps * loader.batch_size, len(loader.dataset))  # pyright: ignore[reportArgumentType]


def _mixed_sources() -> ValueError:
    return ValueError(
        "Predictions got some rows while a batch of eval_loader was in use, and others while none was, so it "
        f"cannot tell where they are in the data set. Is a batch loaded ahead? {_GIVE_INDEX}"
    )


def _wrong_number(more_or_fewer: str, batch: range) -> ValueError:
    return ValueError(
        f"Predictions got {more_or_fewer} rows than the batch has samples ({len(batch)}, from position "
        f"{batch.start}), so it cannot tell which row is which sample. {_GIVE_INDEX}"
    )
