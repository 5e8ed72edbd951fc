"""The host's global random generators: Python's, NumPy's and torch's."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def torch_state(generator: torch.Generator = torch.default_generator) -> torch.Tensor:
    """Read from a copy, since torch can collect garbage while it holds the generator's lock.

    That lets another thread run, which waits for the lock without giving up the GIL, for ever.
    """
    return generator.clone_state().get_state()


def generator_states() -> dict[str, Any]:
    """As plain data, which ``torch.load(weights_only=True)`` opens."""
    kind, words, *rest = np.random.get_state()
    numpy = (kind, np.asarray(words).tolist(), *rest)
    return {"numpy": numpy, "python": random.getstate(), "torch": torch_state()}


def set_generator_states(states: Mapping[str, Any]) -> None:
    np.random.set_state(states["numpy"])
    random.setstate(states["python"])
    torch.set_rng_state(states["torch"])


@contextmanager
def forked_generators(start: Mapping[str, Any]) -> Iterator[None]:
    """The block draws from ``start``, and the draws after it are as if it had not run."""
    outside = generator_states()
    set_generator_states(start)
    try:
        yield
    finally:
        set_generator_states(outside)
