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
    """Loads objects from a checkpoint, which may be one that ignite wrote.

    A file is first checked for damage, and is opened with ``weights_only=True``. Each rank that calls this
    reads the file itself, with no communication. The checkpoint, the objects or both may be sharded. To
    continue an interrupted run exactly, use ``Checkpoint(..., resume=True)`` instead.

    Example:
        >>> import torch
        >>> from instep.handlers import Checkpoint
        >>> saved, model = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
        >>> Checkpoint.load_objects({"model": model}, {"model": saved.state_dict()})
        >>> torch.equal(model.weight, saved.weight)
        True

    Args:
        to_load: The objects to load into, under the keys that they had in ``to_save``. It may leave some out.
        checkpoint: A path, a URL, or a dict that is already loaded.
        **kwargs: Passed to the models' ``load_state_dict``, such as ``strict=False``.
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
    """Returns a ``score_function`` that reads a metric from ``engine.state.metrics``.

    Args:
        metric_name: The name under which the metric is attached.
        score_sign: 1 or -1, by which the metric is multiplied.
    """
    check_choice("score_sign", score_sign, (1, -1))
    return lambda engine: score_sign * value_of(engine.state.metrics[metric_name])


def _read(folder: Folder, name: str) -> Any:
    if folder.is_folder(name):
        sharded.verify(folder.inside(name))
        return sharded.read(folder.inside(name))[1].payload
    zip_format.verify(folder, name)
    return zip_format.read_payload(folder, name)
