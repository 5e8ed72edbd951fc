"""Turns the terms of a batch into tables. This is what needs them to have a row for each sample."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ...core.errors import NoRowsError
from ...kernels.terms import itself, product, remainder_if_exact
from ...statistics import Count, Histogram, Max, Min, Samples, Statistic, Sum
from ...statistics.counts import cells_and_ones
from ...statistics.flags import Flag
from ...statistics.keys import key_of, kind_of
from ...statistics.limbs import limbs_of, sum_by_group
from ...statistics.sums_by_bin import SumByBin
from ...statistics.sums_of_terms import sum_of
from .grouping import Groups, grouped
from .tables import Rows, Sums, Table

_Entries = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The sample, the cell and the value of each term that is not 0."""


class KeyedSamples:
    """The samples of one batch, each with its keys and perhaps a weight.

    A statistic may have several rows for each, such as its pixels. They follow each other.
    """

    def __init__(self, count: int, keys: Sequence[np.ndarray], weights: np.ndarray | None = None) -> None:
        self._count, self._keys, self._weights = count, list(keys), weights
        self._distinct_keys = [key[self._groups.examples] for key in keys]

    @cached_property
    def _groups(self) -> Groups:
        return grouped(self._keys, self._count)

    def tally(self, is_counted: np.ndarray) -> Sums:
        """How many samples count, for each key that occurs."""
        if not self._keys:
            return Sums(Count, (), [], {0: np.array([np.count_nonzero(is_counted)], np.int64)}, 1)
        size = len(self._groups.examples)
        counts = np.bincount(self._groups.of_rows[is_counted], minlength=size)
        return Sums(Count, (), self._distinct_keys, {0: counts}, size)

    def table(self, name: str, statistic: Any, *, is_weighted: bool = True) -> Table:
        kind = _kind_of(name, statistic)
        weights = self._weights if is_weighted and not issubclass(kind, Flag) else None
        if kind is Samples:
            return self._rows(kind, name, statistic._columns, statistic._ordered, weights)
        if kind in (Max, Min):
            return self._rows(kind, name, [statistic._terms.double()], False, None)
        if kind is Histogram:
            return self._sums(kind, tuple(statistic._shape), [self._cells_named(name, statistic)], weights)
        if isinstance(statistic, SumByBin):
            samples, places, values = _nonzero(self._by_sample(name, statistic.values)[:, None])
            bins = statistic.bins.cpu().numpy().reshape(self._count, -1)[samples, places]
            return self._sums(kind, (statistic.size,), [(samples, bins, values)], weights)
        if kind in (Sum, Count) and not self._keys and (total := self._total(statistic, weights)):
            return Sums(kind, (), [], limbs_of(total), 1)
        if kind is Sum:
            parts = [self._by_sample(name, terms.double()) for terms in statistic._terms]
        elif kind is Count:
            parts = [self._counts(name, statistic._rows())]
        else:
            parts = [self._counts(name, torch.atleast_1d(statistic._mask).bool()).flatten(1).sum(1, True)]
        return self._sums(kind, tuple(parts[0].shape[2:]), list(map(_nonzero, parts)), weights)

    def _total(self, statistic: Any, weights: np.ndarray | None) -> Fraction | None:
        """Without keys, one number for each sample needs no table. None if it is not that simple."""
        parts: Any = statistic._terms if isinstance(statistic, Sum) else [statistic._rows()]
        if isinstance(parts[0], int):
            each, rest = divmod(parts[0], self._count)
            return None if rest else each * (Fraction(self._count) if weights is None else self._total_weight)
        # Without weights, counts are not rounded to float64.
        if any(part.shape != (self._count,) for part in parts) or (
            weights is None and isinstance(statistic, Count)
        ):
            return None
        factors = [] if weights is None else [torch.from_numpy(weights)]
        terms = [itself] if weights is None else [product, remainder_if_exact]
        totals = [sum_of(terms, part.cpu(), *factors).total() for part in parts]
        return sum(totals, Fraction(0)) if all(isinstance(each, Fraction) for each in totals) else None

    @cached_property
    def _total_weight(self) -> Fraction:
        return sum_of([itself], torch.as_tensor(self._weights, device="cpu")).total()

    def _by_sample(self, name: str, terms: torch.Tensor) -> torch.Tensor:
        """As (samples, rows of each, ...)."""
        if not terms.ndim or not len(terms) or len(terms) % self._count:
            raise NoRowsError(
                f"its term {name!r} has the shape {tuple(terms.shape)} for {self._count} samples"
            )
        return terms.reshape(self._count, len(terms) // self._count, *terms.shape[1:])

    def _counts(self, name: str, terms: torch.Tensor | int) -> torch.Tensor:
        if not isinstance(terms, int):
            by_sample = self._by_sample(name, terms)
            return by_sample if by_sample.shape[1] == 1 else by_sample.sum(1, keepdim=True)
        if terms % self._count:
            raise NoRowsError(f"its term {name!r} is the number {terms} for {self._count} samples")
        return torch.full((self._count, 1), terms // self._count, device="cpu")

    def _cells_named(self, name: str, histogram: Histogram) -> _Entries:
        self._by_sample(name, histogram._parts[0][0])
        size, parts = math.prod(histogram._shape), [cells_and_ones(*part) for part in histogram._parts]
        parts[1:] = [(cells + i * size // len(parts), ones) for i, (cells, ones) in enumerate(parts[1:], 1)]
        cells, ones = (_side_by_side(flat, self._count) for flat in zip(*parts, strict=True))
        if size <= cells.shape[1]:
            # An image has more pixels than the table has cells, so less has to leave the device.
            return _nonzero(cells.new_zeros(self._count, size).scatter_add_(1, cells, ones)[:, None])
        samples, places, values = _nonzero(ones[:, None])
        named = cells.cpu().numpy()[samples, places]
        if len(named) and not 0 <= named.min() <= named.max() < size:
            raise IndexError(f"The Histogram {name!r} names cells outside its table of {size}")
        if cells.shape[1] == 1:
            return samples, named, values
        # Counts are added up before they are weighted, whichever way they came.
        groups = grouped([samples, named], len(samples))
        return (
            samples[groups.examples],
            named[groups.examples],
            np.bincount(groups.of_rows, values).astype(int),
        )

    def _sums(
        self, kind: Any, shape: tuple[int, ...], parts: list[_Entries], weights: np.ndarray | None
    ) -> Sums:
        samples, cells, terms = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
        of_terms = self._groups.of_rows[samples]
        groups = grouped([of_terms, cells] if shape else [of_terms], len(samples))
        keys = [key[of_terms[groups.examples]] for key in self._distinct_keys]
        if shape:
            keys.append(cells[groups.examples])
        size = len(groups.examples)
        limbs = sum_by_group(terms, None if weights is None else weights[samples], groups.of_rows, size)
        return Sums(kind, shape, keys, limbs, size)

    def _rows(
        self,
        kind: Any,
        name: str,
        columns: Sequence[torch.Tensor],
        is_ordered: bool,
        weights: np.ndarray | None,
    ) -> Rows:
        (rows_of_each, *others) = {self._by_sample(name, column).shape[1] for column in columns}
        if others:
            raise NoRowsError(f"the columns of its term {name!r} differ in length")
        samples = np.arange(self._count).repeat(rows_of_each)
        columns = [column.cpu() for column in columns]
        if weights is not None:
            columns.append(torch.from_numpy(weights[samples]))
        keys, form = [key[samples] for key in self._keys], (is_ordered, weights is not None)
        return Rows(kind, form, keys, dict(enumerate(columns)), len(samples)).joined([])


def _kind_of(name: str, statistic: Any) -> Any:
    if not isinstance(statistic, Statistic):
        raise TypeError(f"terms must give statistics such as Sum(...), got {type(statistic)} for {name!r}")
    own = type(statistic)
    kind = kind_of(key_of(name, own))
    is_ours = kind.__module__.startswith(Statistic.__module__.rpartition(".")[0])
    if not is_ours or (own.add_to, own.export) != (kind.add_to, kind.export):
        raise NoRowsError(f"its term {name!r} is a {own.__name__}, which combines rows in a way of its own")
    return kind


def _side_by_side(parts: Sequence[torch.Tensor], rows: int) -> torch.Tensor:
    first, *others = (part.reshape(rows, -1) for part in parts)
    return torch.cat([first, *others], 1) if others else first


def _nonzero(by_sample: torch.Tensor) -> _Entries:
    """From (samples, rows of each, ...)."""
    flat = by_sample.cpu().numpy().reshape(-1)
    places, cells = np.flatnonzero(flat), math.prod(by_sample.shape[2:])
    if len(flat) == len(by_sample):
        return places, np.zeros_like(places), flat[places]
    return places // (by_sample.shape[1] * cells), places % cells, flat[places]
