"""Streams and samplers, written in the ways that users write them."""

import random

import numpy as np
import torch
from torch.utils.data import IterableDataset, WeightedRandomSampler


class Counting(IterableDataset):
    """``reads`` counts the samples that it has given in this process."""

    def __init__(self, *bounds):
        self.values, self.reads = range(*bounds), 0

    def __iter__(self):
        for value in self.values:
            self.reads += 1
            yield value


class Stateful(Counting):
    """It goes on where it was left, and shuffles anew each time that it runs out."""

    def __init__(self, *bounds):
        super().__init__(*bounds)
        self.position = self.passes = 0

    def __iter__(self):
        for value in random.Random(self.passes).sample(self.values, len(self.values))[self.position :]:
            self.position, self.reads = self.position + 1, self.reads + 1
            yield value
        self.position, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"position": self.position, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


class Bookmarked(Counting):
    """It starts from its beginning, unless a state has just been loaded."""

    position = bookmark = 0

    def __iter__(self):
        self.position, self.bookmark = self.bookmark, 0
        for value in self.values[self.position :]:
            self.position, self.reads = self.position + 1, self.reads + 1
            yield value

    def state_dict(self):
        return {"position": np.array(self.position)}

    def load_state_dict(self, state):
        self.bookmark = int(state["position"])


class Buffered(Counting):
    """It shuffles through a buffer, with the default generator."""

    def __iter__(self):
        buffer = []
        for value in self.values:
            buffer.append(value)
            if len(buffer) == 4:
                yield buffer.pop(int(torch.randint(4, ())))
        yield from buffer


class Buckets:
    """Batches of 5 to 7 samples. It shuffles its list in place, so each epoch builds on the one before."""

    def __init__(self, samples):
        self.indices = list(range(samples))

    def __iter__(self):
        np.random.shuffle(self.indices)
        start = 0
        while start + (size := random.randint(5, 7)) <= len(self.indices):
            yield self.indices[start : start + size]
            start += size


class Endless:
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        while True:
            yield from torch.randperm(self.samples).tolist()


def weighted(samples, generator=None):
    return WeightedRandomSampler(torch.arange(1.0, samples + 1), samples, generator=generator)


SOURCES = {
    "shuffle": lambda n: (torch.arange(n), {}),
    "weights": lambda n: (torch.arange(n), {"sampler": weighted(n)}),
    "own generator": lambda n: (torch.arange(n), {"sampler": weighted(n, torch.Generator().manual_seed(1))}),
    "buckets": lambda n: (torch.arange(n), {"batch_sampler": Buckets(n)}),
    "stream": lambda n: (Counting(n), {}),
    "buffered stream": lambda n: (Buffered(n), {}),
    "stateful stream": lambda n: (Stateful(n), {}),
    "bookmarked stream": lambda n: (Bookmarked(n), {}),
}
"""A data set of n samples, and train_loader's options for it."""

SHARDS = {
    "sharded list": lambda start, stop: torch.arange(start, stop),
    "sharded stream": Buffered,
    "sharded stateful stream": Stateful,
    "sharded bookmarked stream": Bookmarked,
}
