"""State that belongs to a run without being in ``to_save``: its metrics and its early stopping."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ignite.engine import Engine
from ignite.metrics import Metric

from ....distributed.discovery import is_local
from ....distributed.exchange.channel import Channel
from ...early_stopping import EarlyStopping
from ...engine.phases import owner_of
from ...evaluation.validation import Validation
from ..payload import leaves


def collect_companions(
    trainer: Engine, objects: Mapping[str, Any], channel: Channel, tag: str
) -> dict[str, Any]:
    """A metric's state takes all ranks, so it is left out unless all have that metric."""
    companions = _companions(trainer, objects)
    by_rank = channel.gather(tag, list(companions))
    states = {}
    for name in (name for name in by_rank[0] if all(name in names for names in by_rank)):
        # That is how a metric says that it has no state_dict.
        with suppress(TypeError):
            states[name] = companions[name].state_dict()
    return states


def restore_companions(trainer: Engine, objects: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    """The user did not ask for these, so one that has changed since must not prevent the resume."""
    for name, companion in _companions(trainer, objects).items():
        try:
            if name in states:
                companion.load_state_dict(states[name])
        except ValueError as error:
            warnings.warn(f"{type(companion).__name__} starts afresh. {error}", stacklevel=1)


def evaluators_of(trainer: Engine) -> list[Engine]:
    return list(dict.fromkeys(each.evaluator for each in _owners(trainer) if isinstance(each, Validation)))


def handlers_around(trainer: Engine) -> list[Any]:
    """The objects behind the handlers of the trainer and of its evaluators."""
    return [each for engine in (trainer, *evaluators_of(trainer)) for each in _owners(engine)]


def _companions(trainer: Engine, objects: Mapping[str, Any]) -> dict[str, Any]:
    owners = list(_owners(trainer))
    evaluators = evaluators_of(trainer)
    stoppers = [each for engine in evaluators for each in _owners(engine) if isinstance(each, EarlyStopping)]
    found = stoppers + [each for each in owners if isinstance(each, EarlyStopping) or _is_our_metric(each)]
    seen = {id(each) for _, each in leaves(objects)}
    counts: Counter[str] = Counter()
    named = {}
    for each in found:
        if id(each) not in seen:
            seen.add(id(each))
            counts[kind := type(each).__name__] += 1
            named[f"{kind} {counts[kind]}"] = each
    return named


def _owners(engine: Engine) -> Iterator[Any]:
    # By name, since the order of the events depends on which have fired so far.
    for event in sorted(engine._event_handlers, key=str):
        yield from (owner_of(handler) for handler, _, _ in engine._event_handlers[event])


def _is_our_metric(owner: Any) -> bool:
    """ignite's own metrics save through ignite.distributed, and load at the same world size only."""
    is_ours = isinstance(owner, Metric) and "_identity" in vars(owner)
    return is_ours and not is_local(vars(owner).get("_group"))
