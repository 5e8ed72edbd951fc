"""The order of a data set's samples in each epoch: a shuffle, or what the user's sampler gives."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from ...exchange.long_work import long_work
from ..fingerprints import fingerprint
from ..seeding import seeded

# A sampler may be endless, so it is drawn in chunks.
_SAMPLES_IN_A_CHUNK = 1 << 18
# Sets a sampler's seeds apart from those of the batches.
_SAMPLER_STREAM = 1 << 31


class Drawing(NamedTuple):
    """How this rank draws an order.

    Attributes:
        entropy: Has the rank in it only if the data is sharded.
    """

    entropy: tuple[int, ...]
    batch_size: Any
    ranks_are_threads: bool


class ShuffledOrder:
    kind = "a shuffle"

    def __init__(self, samples: int) -> None:
        self._samples = samples

    def count(self, how: Drawing) -> int:
        return self._samples // how.batch_size

    def draw(self, how: Drawing, epoch: int, is_resumed: bool) -> tuple[None, Iterator[list[int]]]:
        # NumPy promises that RandomState's streams never change, so a run resumes on any version.
        order = np.random.RandomState(np.random.MT19937([*how.entropy, epoch])).permutation(self._samples)
        batches = order[: self.count(how) * how.batch_size].reshape(-1, how.batch_size)
        return None, (batch.tolist() for batch in batches)


class SampledOrder:
    """A sampler may carry state from epoch to epoch, such as a generator or a list that it shuffles in
    place. So after a resume, the draws that the saved run made are made again.

    Attributes:
        history: For each pass so far, its epoch and the number of chunks that were drawn.
        saved_history: That of a loaded state, until it has been repeated.
    """

    def __init__(self, sampler: Any, gives_batches: bool) -> None:
        self.kind = "a batch sampler" if gives_batches else "a sampler"
        self._gives_batches = gives_batches
        self._sampler = sampler
        self.history: tuple[tuple[int, int], ...] = ()
        self.saved_history: tuple[tuple[int, int], ...] = ()

    def count(self, how: Drawing) -> int:
        # Some samplers make their batches in order to count them.
        with seeded([*how.entropy, _SAMPLER_STREAM], how.ranks_are_threads):
            return len(self._sampler) // (1 if self._gives_batches else how.batch_size)

    def draw(self, how: Drawing, epoch: int, is_resumed: bool) -> tuple[str, Iterator[list[Any]]]:
        """The batches, after a digest of their first chunk."""
        owed, self.saved_history, resumed = self.saved_history[len(self.history) :], (), None
        with long_work("resuming"):
            for earlier, drawn in owed:
                chunks = self._chunks(how, earlier)
                if is_resumed and earlier == epoch:
                    resumed = chain([next(chunks)], chunks)
                else:
                    deque(islice(chunks, drawn), maxlen=0)
        chunks = resumed or self._chunks(how, epoch)
        first = next(chunks)
        return fingerprint(first), chain(first, chain.from_iterable(chunks))

    def _chunks(self, how: Drawing, epoch: int) -> Iterator[list[list[Any]]]:
        entry, batches = len(self.history), self._batches(how.batch_size, epoch)
        for number in count(1):
            chunk, samples = [], 0
            with seeded([*how.entropy, _SAMPLER_STREAM, epoch, number], how.ranks_are_threads):
                while samples < _SAMPLES_IN_A_CHUNK and (batch := next(batches, None)) is not None:
                    chunk.append(batch)
                    samples += len(batch)
            self.history = (*self.history[:entry], (epoch, number), *self.history[entry + 1 :])
            yield chunk
            if samples < _SAMPLES_IN_A_CHUNK:
                return

    def _batches(self, batch_size: int, epoch: int) -> Iterator[list[Any]]:
        for each in _layers(self._sampler):
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)
        if not self._gives_batches:
            indices, is_first = iter(self._sampler), True
            while len(batch := _listed(islice(indices, batch_size))) == batch_size:
                is_first = False
                yield batch
            if is_first:
                raise ValueError(f"A batch has {batch_size} samples, but the sampler gives only {len(batch)}")
            return
        for batch in map(_listed, self._sampler):
            if not batch:
                raise ValueError(f"{type(self._sampler).__name__} gave an empty batch in epoch {epoch}")
            yield batch


def refuse_splitting(sampler: Any) -> None:
    """One that does not show it is caught when the ranks compare their orders."""
    for each in _layers(sampler):
        ranks = (getattr(each, name, None) for name in ("num_replicas", "num_processes", "world_size"))
        if isinstance(each, DistributedSampler) or any(isinstance(n, int) and n > 1 for n in ranks):
            raise ValueError(
                f"{type(each).__name__} splits the data by rank, and train_loader would split it again. "
                "Leave it out, pass a sampler of the global order, or pass sharded=True."
            )


def _layers(sampler: Any) -> Iterator[Any]:
    """It, and the samplers that it wraps."""
    yield sampler
    for name in ("batch_sampler", "sampler"):
        if (inner := getattr(sampler, name, None)) is not None and inner is not sampler:
            yield from _layers(inner)


def _listed(indices: Iterable[Any]) -> list[Any]:
    return [each.tolist() if isinstance(each, torch.Tensor) else each for each in indices]
