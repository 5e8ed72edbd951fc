"""The static methods of `Checkpoint`. They do not communicate."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine

from ...common.arguments import check_choice
from ...distributed.exchange.long_work import long_work
from . import payload
from .stores import zip_format
from .stores.folders import split


@long_work("loading a checkpoint")
def load_objects(
    to_load: Mapping[str, Any], checkpoint: str | os.PathLike[str] | Mapping[str, Any], **kwargs: Any
) -> None:
    """Loads each object from a checkpoint, or from its file, which is first checked for damage.

    The file may be ignite's. ``kwargs``, such as ``strict=False``, go to the models' ``load_state_dict``.
    """
    payload.check_objects("to_load", to_load, "load_state_dict")
    if isinstance(checkpoint, str | os.PathLike):
        folder, name = split(checkpoint)
        zip_format.verify(folder, name)
        checkpoint = zip_format.read_payload(folder, name)
    elif not isinstance(checkpoint, Mapping):
        raise TypeError(f"checkpoint must be a path or a dict, got {checkpoint!r}")
    for target, state in payload.pair_up(to_load, checkpoint):
        payload.load(target, state, **kwargs)


def get_default_score_fn(metric_name: str, score_sign: float = 1.0) -> Callable[[Engine], Any]:
    """A ``score_function`` that gives that metric, times 1 or -1."""
    check_choice("score_sign", score_sign, (1, -1))
    return lambda engine: score_sign * engine.state.metrics[metric_name]
