"""What handlers know about engines without being told: who runs an evaluator, and who is resuming."""

import inspect
import weakref

from ignite.engine import Engine

_trainers: "weakref.WeakKeyDictionary[Engine, weakref.ref[Engine]]" = weakref.WeakKeyDictionary()

resuming: "weakref.WeakSet[Engine]" = weakref.WeakSet()
"""Trainers that are repeating their first events after a resume. Nothing in those is scored or saved."""


def link(evaluator: Engine, trainer: Engine) -> None:
    _trainers[evaluator] = weakref.ref(trainer)


def check_engine(name: str, value: object) -> Engine:
    if not isinstance(value, Engine):
        raise TypeError(f"{name} must be an ignite Engine, got {value!r}")
    return value


def run_by(engine: Engine) -> Engine | None:
    """The trainer that runs this engine, through a `Validation` or from any handler of its own."""
    if engine in _trainers and (trainer := _trainers[engine]()) is not None:
        return trainer
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is Engine.run.__code__ and frame.f_locals["self"] is not engine:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None
