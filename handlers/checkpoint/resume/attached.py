"""What is attached to the trainer, and is saved without being in ``to_save``.

That is its metrics, its early stopping and ignite's gradient scaler. Files have them under "companions".
"""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from torch.amp import GradScaler  # pyright: ignore[reportPrivateImportUsage]

from ....common.protocols import NoStateError, SavedWithRun
from ....distributed.exchange.channel import Channel
from ...engine.run import Run
from .. import payload


def attached_to(trainer: Run, objects: Mapping[str, Any], stoppers: Iterable[Any]) -> dict[str, Any]:
    """By class and number, such as "Accuracy 1". Those in ``to_save`` are left out."""
    found = [*stoppers, *filter(_is_our_metric, trainer.handlers)]
    # create_supervised_trainer(scaler=True) makes it, and the saved gradients are in its scale.
    if isinstance(scaler := getattr(trainer.engine.state, "scaler", None), GradScaler):
        found.append(scaler)
    seen = {id(each) for _, each in payload.objects_in(objects)}
    counts: Counter[str] = Counter()
    named = {}
    for each in found:
        if id(each) not in seen:
            seen.add(id(each))
            counts[kind := type(each).__name__] += 1
            named[f"{kind} {counts[kind]}"] = each
    return named


def capture_attached(attached: Mapping[str, Any], channel: Channel, tag: str) -> dict[str, Any]:
    """A metric's state takes all ranks, so it is left out unless all have that metric."""
    by_rank = channel.gather(tag, list(attached))
    states = {}
    for name in (name for name in by_rank[0] if all(name in names for names in by_rank)):
        try:
            with suppress(NoStateError):
                states[name] = _loadable(attached[name].state_dict(), name)
        except TypeError as error:
            warnings.warn(f"{name} is not saved, and will start afresh after a resume. {error}", stacklevel=1)
    return states


def restore_attached(attached: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    """The user did not ask for these, so one that has changed since must not prevent the resume."""
    for name, each in attached.items():
        try:
            if name in states:
                each.load_state_dict(states[name])
        except ValueError as error:
            warnings.warn(f"{type(each).__name__} starts afresh. {error}", stacklevel=1)


def _loadable(state: Any, name: str) -> Any:
    if place := payload.find_unloadable(state, (name,)):
        raise TypeError(f"It would not load because of {place}.")
    return state


def _is_our_metric(handler: Any) -> bool:
    # By its class, since one of ignite's metrics claims to have any attribute.
    return issubclass(type(handler), SavedWithRun) and handler._is_saved_with_run()
