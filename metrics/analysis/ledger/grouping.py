"""Finds the rows that have equal keys."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Groups(NamedTuple):
    """Numbered in the order of their keys.

    Attributes:
        of_rows: The group of each row.
        examples: A row of each group.
    """

    of_rows: np.ndarray
    examples: np.ndarray


def grouped(keys: Sequence[np.ndarray], rows: int) -> Groups:
    """By int64 columns, of which the first counts most. Without any, all rows are one group."""
    if not rows:
        return Groups(np.zeros(0, np.int64), np.zeros(0, np.int64))
    codes, span = np.zeros(rows, np.int64), 1
    for column in keys:
        lowest = int(column.min())
        width = int(column.max()) - lowest + 1
        if span * width >= 2**62:
            (codes, span), (column, width), lowest = _numbered(codes), _numbered(column), 0
        codes *= width
        codes += column - lowest
        span *= width
    if span > 2 * rows + 1024:
        codes, span = _numbered(codes)
    # Few enough codes need no sort.
    examples = np.full(span, -1)
    examples[codes] = np.arange(rows)
    occurs = examples >= 0
    if occurs.all():
        return Groups(codes, examples)
    return Groups((occurs.cumsum() - 1)[codes], examples[occurs])


def _numbered(values: np.ndarray) -> tuple[np.ndarray, int]:
    """Each value's place among the distinct ones, and how many those are."""
    ordered = np.sort(values)
    distinct = ordered[np.concatenate([[True], ordered[1:] != ordered[:-1]])]
    return np.searchsorted(distinct, values), len(distinct)
