"""The static methods of `Checkpoint`. They do not communicate."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine

from ...common.arguments import check_choice
from ...distributed.exchange.long_work import long_work
from ..engine.results import value_of
from . import payload
from .fitting import fitted_to
from .stores import sharded, zip_format
from .stores.folders import Folder, split


@long_work("loading a checkpoint")
def load_objects(
    to_load: Mapping[str, Any], checkpoint: str | os.PathLike[str] | Mapping[str, Any], **kwargs: Any
) -> None:
    """Loads each object from a checkpoint, or from its file, which is first checked for damage.

    The file may be ignite's. Either it or the objects may be sharded, or both. ``kwargs``, such as
    ``strict=False``, go to the models' ``load_state_dict``.
    """
    payload.check_objects("to_load", to_load, "load_state_dict")
    if isinstance(checkpoint, str | os.PathLike):
        checkpoint = _read(*split(checkpoint))
    elif not isinstance(checkpoint, Mapping):
        raise TypeError(f"checkpoint must be a path or a dict, got {checkpoint!r}")
    pairs, among_sharded = payload.pair_up(to_load, checkpoint), payload.any_sharded(to_load)
    # All is read first, so that a failed read changes no object.
    for target, state in [(each, fitted_to(each, state, among_sharded)) for each, state in pairs]:
        payload.load(target, state, **kwargs)


def get_default_score_fn(metric_name: str, score_sign: float = 1.0) -> Callable[[Engine], Any]:
    """A ``score_function`` that gives that metric, times 1 or -1."""
    check_choice("score_sign", score_sign, (1, -1))
    return lambda engine: score_sign * value_of(engine.state.metrics[metric_name])


def _read(folder: Folder, name: str) -> Any:
    if folder.is_folder(name):
        sharded.verify(folder.inside(name))
        return sharded.read(folder.inside(name))[1].payload
    zip_format.verify(folder, name)
    return zip_format.read_payload(folder, name)
