"""Keeps one row for each index, and notices if the others were no mere repeats."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from .rows import Rows

# A model's outputs change in the last bits with the make-up of a batch.
_TOLERANCE = 1e-4


class RepeatFilter:
    """A sampler pads with fewer samples than there are ranks. So that many unlike repeats are an error.

    Attributes:
        doubt: The warning, if there were some, but fewer.
    """

    def __init__(self, ranks: int) -> None:
        self._ranks, self._unlike = ranks, 0
        self.doubt: str | None = None

    def __call__(self, blocks: Iterable[Rows]) -> Iterator[Rows]:
        """The blocks are sorted, and none is empty."""
        previous: list[Rows] = []
        for block in blocks:
            rows = Rows.joined([*previous, block])
            is_first = np.concatenate([[True], rows.index[1:] != rows.index[:-1]])
            if len(repeats := np.flatnonzero(~is_first)):
                self._compare(rows[repeats - 1], rows[repeats])
            yield block[is_first[len(previous) :]]
            previous = [block[-1:]]

    def _compare(self, firsts: Rows, seconds: Rows) -> None:
        differs = {name: _differs(values, seconds.columns[name]) for name, values in firsts.columns.items()}
        if not len(unlike := np.flatnonzero(np.any(list(differs.values()), axis=0))):
            return
        self._unlike += len(unlike)
        row = unlike[0]
        name = next(name for name, each in differs.items() if each[row])
        finding = f"Predictions has rows with the index {firsts.index.item(row)!r} that differ in {name!r}"
        cure = "Give each sample an index of its own on all ranks, and by hand call reset() between passes."
        if self._unlike >= self._ranks:
            raise ValueError(f"{finding}. {cure}")
        self.doubt = f"{finding}, and keeps only the first. That is right if a sampler repeated it. {cure}"


def _differs(firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """For each row."""
    shape = len(firsts), math.prod(firsts.shape[1:])
    firsts, seconds = firsts.reshape(shape), seconds.reshape(shape)
    if firsts.dtype.kind != "f":
        return (firsts != seconds).any(axis=1)
    scale = np.abs(firsts).max(axis=1, keepdims=True, initial=0, where=np.isfinite(firsts))
    with np.errstate(all="ignore"):
        is_close = (firsts == seconds) | (np.abs(firsts - seconds) <= _TOLERANCE * scale)
    return np.any(~is_close & ~(np.isnan(firsts) & np.isnan(seconds)), axis=1)
