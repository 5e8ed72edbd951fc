"""Makes what is drawn for a batch depend on that batch, and not on who loads it or on what came before."""

import random
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import get_worker_info

from ...common.generators import torch_state
from . import monai

Entropy = Sequence[int]

_DRAWS = {"rand", "randn", "randint", "randperm", "multinomial", "bernoulli", "normal", "poisson"}
_DRAWS |= {"random_", "uniform_", "normal_", "bernoulli_", "exponential_"}
_generators_lock = threading.RLock()


class SeededIndices(list[Any]):
    """A batch's indices. A worker unpickles them just before it loads the batch, and that seeds it."""

    def __init__(self, indices: Iterable[Any], entropy: Entropy) -> None:
        super().__init__(indices)
        self.entropy = entropy

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (list(self), self.entropy)


@contextmanager
def seeded(entropy: Entropy, ranks_are_threads: bool) -> Iterator[Callable[[Entropy], None]]:
    """The block's draws depend on ``entropy`` alone, and those after it are as if it had not run.

    It gives a function that seeds the rest of the block anew.
    """
    with ExitStack() as stack:
        generator = torch.default_generator
        if ranks_are_threads and get_worker_info() is None:
            # The other ranks go on drawing dropout masks from torch's generator, so it is left to them.
            stack.enter_context(_generators_lock)
            stack.enter_context(_DrawingFrom(generator := torch.Generator()))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(generator.set_state, torch_state(generator))
        _seed(entropy, generator)
        yield partial(_seed, generator=generator)


class _DrawingFrom(TorchFunctionMode):
    """On this thread alone, torch's random functions default to that generator."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) in _DRAWS and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)


def _seed(entropy: Entropy, generator: torch.Generator) -> None:
    words = np.random.SeedSequence(entropy).generate_state(3).tolist()
    random.seed(words[0])
    np.random.seed(words[1])
    generator.manual_seed(words[2])


def _seed_worker(indices: list[Any], entropy: Entropy) -> list[Any]:
    if get_worker_info() is not None:
        _seed(entropy, torch.default_generator)
        monai.seed(_this_workers_transforms(), entropy)
    return indices


@cache
def _this_workers_transforms() -> list[Any]:
    worker: Any = get_worker_info()
    return monai.random_transforms(worker.dataset)
