"""Cuts some samples out of an output of any form."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ....common.columns import is_list_of_samples
from ....common.nested import Keys, leaves

History = dict[Keys, set[int] | None]
"""For each entry of the outputs so far, the batch sizes that it has had. None once it had another length."""


def lengths_in(output: Any, has_heads: bool, count: int | None = None) -> Iterator[int]:
    """Those of the entries that could have a row for each sample, of which there may be ``count``."""
    if isinstance(output, torch.Tensor | np.ndarray):
        yield from output.shape[:1]
    elif is_list_of_samples(output):
        yield len(output)
    elif isinstance(output, tuple | list | Mapping):
        for entry in output.values() if isinstance(output, Mapping) else output:
            if _lists_samples(entry, has_heads, count):
                yield len(entry)
            else:
                yield from lengths_in(entry, has_heads, count)


class Cutter:
    """For one output with ``count`` samples. It cuts each entry that has a row for each.

    Args:
        has_heads: A list of batches is a model's several outputs, also if they are as many as the samples.
        history: A last batch may by chance be as long as an entry that is no batch, such as class weights.
    """

    def __init__(self, output: Any, count: int, has_heads: bool, history: History) -> None:
        self._output, self._count, self._has_heads, self._history = output, count, has_heads, history
        self._doubts: dict[Any, None] = {}

    def take(self, rows: Sequence[int] | np.ndarray) -> Any:
        is_entry = not isinstance(self._output, tuple | list) or is_list_of_samples(self._output)
        return (self._of_entry if is_entry else self._of_entries)(
            self._output, np.asarray(rows, np.int64), ()
        )

    def warn_of_doubts(self) -> None:
        for name in self._doubts:
            warnings.warn(
                f"The batch size and the number of classes are both {self._count}, so the loss's argument "
                f"{name!r} may have a value for each sample. It is taken to have one for each class. If so, "
                "bind it to loss_fn with functools.partial. If not, use another batch size.",
                stacklevel=1,
            )

    def _of_entry(self, entry: Any, rows: np.ndarray, keys: Keys) -> Any:
        if isinstance(entry, torch.Tensor | np.ndarray):
            is_batch = entry.ndim > 0 and self._fits(len(entry), keys) and not self._is_in_doubt(entry, keys)
            return entry[rows] if is_batch else entry
        is_list = isinstance(entry, tuple | list) and self._fits(len(entry), keys)
        if is_list and _lists_samples(entry, self._has_heads, self._count):
            return [entry[row] for row in rows]
        return self._of_entries(entry, rows, keys)

    def _of_entries(self, entries: Any, rows: np.ndarray, keys: Keys) -> Any:
        if isinstance(entries, Mapping):
            return {key: self._of_entry(entry, rows, (*keys, key)) for key, entry in entries.items()}
        if isinstance(entries, tuple | list):
            rebuild = getattr(entries, "_make", list if isinstance(entries, list) else tuple)
            return rebuild(self._of_entry(entry, rows, (*keys, index)) for index, entry in enumerate(entries))
        return entries

    def _fits(self, length: int, keys: Keys) -> bool:
        if length != self._count:
            self._history[keys] = None
        elif (counts := self._history.setdefault(keys, set())) is not None:
            counts.add(length)
        return self._history[keys] is not None

    def _is_in_doubt(self, entry: Any, keys: Keys) -> bool:
        """A vector among a loss's arguments that has so far had a value for each class too."""
        is_argument = keys[-2:-1] in ((2,), ("criterion_kwargs",)) and isinstance(keys[-1], str)
        if not is_argument or entry.ndim > 1 or self._history[keys] != {self._count} or self._count == 1:
            return False
        if any(self._count in getattr(each, "shape", ())[1:] for _, each in leaves(self._output)):
            self._doubts[keys[-1]] = None
        return keys[-1] in self._doubts


def _lists_samples(entry: Any, has_heads: bool, count: int | None) -> bool:
    """And not a model's several outputs, each of which is a batch."""
    if not isinstance(entry, tuple | list):
        return False
    lengths = {len(each) if torch.is_tensor(each) and each.ndim else None for each in entry}
    if len(lengths) != 1 or None in lengths or (count is not None and lengths != {count}):
        return True
    return isinstance(entry, list) and not has_heads and count in (None, len(entry))
