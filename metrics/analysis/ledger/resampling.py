"""Draws samples or clusters with replacement, in a way that cannot depend on who held them."""

import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from .grouping import grouped
from .ledger import SEEN, Ledger
from .tables import Rows, Sums, Table

# From this many copies of each kind, it is quicker to draw how many of each there are.
_MANY_COPIES = 16


class Resampler:
    """Draws the first level of keys of ledgers that have seen the same samples. So they stay paired.

    Clusters are put in the order of their keys. A sample's key tells where it arrived, so samples are put
    in the order of a digest of their terms, and those with equal terms are one kind.

    Attributes:
        size: How many samples or clusters there are.
        has_few_kinds: So the same resample is likely to be drawn again.
    """

    def __init__(self, ledgers: Sequence[Ledger], are_clusters: bool) -> None:
        seen = [ledger.tables[SEEN] for ledger in ledgers if SEEN in ledger.tables]
        kinds = np.unique(
            np.concatenate([each.keys[0][each.values[0] > 0] for each in map(_with_counts, seen)])
        )
        self.size, self._copies = len(kinds), np.ones(len(kinds), np.int64)
        if not are_clusters:
            _, examples, self._copies = np.unique(_digests(ledgers, kinds), True, False, True)
            kinds = kinds[examples]
        self.has_few_kinds = len(kinds) * _MANY_COPIES <= self.size
        self._labels = [ledger.labels[1:] for ledger in ledgers]
        self._tables = [
            {key: _resampler_of(table, kinds) for key, table in ledger.tables.items()} for ledger in ledgers
        ]

    def whole(self) -> list[Ledger]:
        return self.resample(self._copies)

    def draws(self, resamples: int, seed: int) -> Iterator[np.ndarray]:
        """How often each kind is drawn. Unlike a Generator, a RandomState draws alike in all versions."""
        generator, kinds = np.random.RandomState(np.random.PCG64(seed)), len(self._copies)
        if self.has_few_kinds:
            for _ in range(resamples):
                yield generator.multinomial(self.size, self._copies / self.size)
        else:
            kind_of = np.arange(kinds).repeat(self._copies)
            for _ in range(resamples):
                drawn = (generator.random_sample(self.size) * self.size).astype(np.int64)
                yield np.bincount(drawn if kinds == self.size else kind_of[drawn], minlength=kinds)

    def resample(self, times: np.ndarray) -> list[Ledger]:
        return [
            Ledger({key: resample(times) for key, resample in tables.items()}, labels)
            for tables, labels in zip(self._tables, self._labels, strict=True)
        ]


def _with_counts(seen: Table) -> Table:
    """A limb is left out if it is all zeros."""
    return Sums(seen.kind, (), seen.keys, {0: np.zeros(seen.length, np.int64)} | seen.values, seen.length)


def _resampler_of(table: Table, kinds: np.ndarray) -> Callable[[np.ndarray], Table]:
    entries, of_entries = _matches(table.keys[0], kinds)
    groups = grouped([key[entries] for key in table.keys[1:]], len(entries))
    order = np.lexsort((of_entries, groups.of_rows))
    entries, of_entries = entries[order], of_entries[order]
    if isinstance(table, Rows):
        return lambda times: table.below_first_key(entries.repeat(times[of_entries]))

    starts = np.flatnonzero(np.diff(groups.of_rows[order], prepend=-1))
    below = table.below_first_key(entries)
    keys = [key[starts] for key in below.keys]

    has_each_kind_once = np.array_equal(of_entries, np.arange(len(kinds)))

    def resample(times: np.ndarray) -> Table:
        times = times if has_each_kind_once else times[of_entries]
        limbs = {
            place: np.dot(limb, times)[None] if len(starts) == 1 else np.add.reduceat(limb * times, starts)
            for place, limb in below.values.items()
        }
        return Sums(table.kind, table.form, keys, limbs, len(starts))

    return resample


def _matches(keys: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The entries whose key is one of those wanted, and which one."""
    entries, order = np.flatnonzero(np.isin(keys, wanted)), np.argsort(wanted)
    return entries, order[np.searchsorted(wanted[order], keys[entries])]


def _digests(ledgers: Sequence[Ledger], samples: np.ndarray) -> np.ndarray:
    """64 bits for each sample. Its entries' digests are added, so their order does not matter."""
    digests = np.zeros(len(samples), np.uint64)
    for index, ledger in enumerate(ledgers):
        for key in ledger.tables.keys() - {SEEN}:
            entries, of_entries = _matches(ledger.tables[key].keys[0], samples)
            np.add.at(digests, of_entries, _of_entries(ledger.tables[key], f"{index} {key}")[entries])
    return digests


def _of_entries(table: Table, name: str) -> np.ndarray:
    of_keys = np.full(table.length, zlib.crc32(name.encode()), np.uint64)
    for key in table.keys[1:]:
        of_keys = _mixed(of_keys, key)
    if isinstance(table, Sums):
        # Whether a limb of zeros is there depends on the other samples.
        limbs = table.values.items()
        parts = (_mixed(_mixed(of_keys, np.array([place])), limb) * (limb != 0) for place, limb in limbs)
        return sum(parts, np.zeros_like(of_keys))
    for index in range(len(table.values)):
        column = table.values[index]
        bits = column.double().view(torch.int64) if column.is_floating_point() else column.long()
        bits = bits.reshape(table.length, -1).numpy()
        places = _mixed(np.zeros(1, np.uint64), np.arange(bits.shape[1]))
        of_keys = _mixed(of_keys, _mixed(places, bits).sum(1))
    return of_keys


def _mixed(digests: np.ndarray, values: np.ndarray) -> np.ndarray:
    """With the constants of SplitMix64, in which each bit of the input changes half of the output."""
    mixed = (digests + values.astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return mixed ^ mixed >> np.uint64(31)
