"""Cuts some samples out of an output of any form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ....common.columns import is_list_of_samples


@dataclass(frozen=True)
class Cutter:
    """For outputs that should have ``count`` samples.

    Attributes:
        has_heads: A list of batches is a model's several outputs, also if they are as many as the samples.
    """

    count: int | None
    has_heads: bool

    def rows_in(self, output: Any) -> int | None:
        """Those of the first entry that has any."""
        if isinstance(output, torch.Tensor | np.ndarray):
            return len(output) if output.ndim else None
        if is_list_of_samples(output):
            return len(output)
        if isinstance(output, tuple | list | Mapping):
            for entry in output.values() if isinstance(output, Mapping) else output:
                if (rows := len(entry) if self._lists_samples(entry) else self.rows_in(entry)) is not None:
                    return rows
        return None

    def take(self, output: Any, rows: Sequence[int] | np.ndarray) -> Any:
        """The output with only those rows, in each entry that has one for each sample."""
        is_entry = not isinstance(output, tuple | list) or is_list_of_samples(output)
        return (self._of_entry if is_entry else self._of_entries)(output, np.asarray(rows, np.int64))

    def _of_entry(self, entry: Any, rows: np.ndarray) -> Any:
        if isinstance(entry, torch.Tensor | np.ndarray):
            return entry[rows] if entry.ndim and len(entry) == self.count else entry
        if self._lists_samples(entry) and len(entry) == self.count:
            return [entry[row] for row in rows]
        return self._of_entries(entry, rows)

    def _of_entries(self, entries: Any, rows: np.ndarray) -> Any:
        if isinstance(entries, Mapping):
            return {key: self._of_entry(entry, rows) for key, entry in entries.items()}
        if isinstance(entries, tuple | list):
            rebuild = getattr(entries, "_make", list if isinstance(entries, list) else tuple)
            return rebuild(self._of_entry(entry, rows) for entry in entries)
        return entries

    def _lists_samples(self, entry: Any) -> bool:
        if not isinstance(entry, tuple | list):
            return False
        lengths = {len(each) if torch.is_tensor(each) and each.ndim else None for each in entry}
        are_batches = len(lengths) == 1 and None not in lengths
        if not are_batches or (self.count is not None and lengths != {self.count}):
            return True
        return not (self.has_heads or self.count not in (None, len(entry)))
