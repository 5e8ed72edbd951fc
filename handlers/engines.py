"""Which trainer an evaluator works for, so that its handlers need not be told."""

import weakref

from ignite.engine import Engine

_trainers: "weakref.WeakKeyDictionary[Engine, weakref.ref[Engine]]" = weakref.WeakKeyDictionary()


def link(evaluator: Engine, trainer: Engine) -> None:
    _trainers[evaluator] = weakref.ref(trainer)


def trainer_of(evaluator: Engine) -> Engine | None:
    """The engine to which a `Validation` of this evaluator is attached."""
    return _trainers[evaluator]() if evaluator in _trainers else None


def check_engine(name: str, value: object) -> Engine:
    if not isinstance(value, Engine):
        raise TypeError(f"{name} must be an ignite Engine, got {value!r}")
    return value
