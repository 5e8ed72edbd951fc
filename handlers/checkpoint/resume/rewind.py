"""Puts an Engine back at a saved point."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from typing import Any

from ignite.engine import Engine, Events
from ignite.exceptions import NotComputableError
from ignite.metrics import Metric

from ...engine import internals
from ...engine.phases import owner_of
from ...engine.progress import Progress

# The place in the data differs by rank, and is stored apart.
_STORED_FIELDS = ("epoch", "iteration", "steps", "stop")


def fields_of(progress: Progress) -> dict[str, Any]:
    return {name: getattr(progress, name) for name in _STORED_FIELDS}


def progress_from(fields: Mapping[str, Any]) -> Progress:
    return Progress(**{name: fields[name] for name in _STORED_FIELDS})


def progress_in(saved: Mapping[str, Any]) -> Progress:
    """The best guess from an Engine's state alone: a file at an epoch's last step is from its end."""
    epochs, steps = divmod(saved["iteration"], saved["epoch_length"] or saved["iteration"] + 1)
    return Progress(epochs + bool(steps), saved["iteration"], steps or None)


def rewind_engine(trainer: Engine, saved: Mapping[str, Any], progress: Progress) -> Progress:
    """Keeps the limits and the epoch length of the run that is starting, and fits ``progress`` to them."""
    state = trainer.state
    limits, length = (state.max_epochs, state.max_iters), state.epoch_length or saved["epoch_length"]
    if saved["epoch_length"] not in (None, length):
        progress = _rescaled(progress, saved["epoch_length"], length)
    others = {key: value for key, value in saved.items() if key != "max_iters"}
    trainer.load_state_dict({**others, "iteration": 0, "epoch_length": length, "max_epochs": None})
    state.max_epochs, state.max_iters = limits
    # The engine adds one as it starts an epoch, and an unfinished one starts again.
    state.epoch = progress.epoch - (progress.steps is not None)
    state.iteration = progress.iteration
    return progress


def complete_epoch(trainer: Engine) -> None:
    """Fires EPOCH_COMPLETED for an epoch whose steps all ran before the restart."""
    internals.set_steps_already_done(trainer, 0)
    internals.fire_wrapped(trainer, Events.EPOCH_COMPLETED, _lenient)


def _lenient(handler: Callable[..., Any]) -> Callable[..., Any]:
    """A metric that was not saved has seen nothing of the epoch, which must not end the run."""
    if not isinstance(owner_of(handler), Metric):
        return handler

    @wraps(handler)
    def lenient(*args: Any, **kwargs: Any) -> None:
        with suppress(NotComputableError):
            handler(*args, **kwargs)

    return lenient


def _rescaled(progress: Progress, old: int, new: int) -> Progress:
    """The engine counts steps as if all epochs had had the new length."""
    if progress.steps is None:
        return replace(progress, iteration=progress.epoch * new)
    if 0 < progress.steps < old:
        warnings.warn(
            f"An epoch had {old} steps and now has {new}, so epoch {progress.epoch} may skip or repeat "
            "samples. With train_loader the length does not depend on the number of ranks.",
            stacklevel=1,
        )
    steps = progress.steps * new // old
    return replace(progress, iteration=(progress.epoch - 1) * new + steps, steps=steps)
