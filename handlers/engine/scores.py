"""One score that all ranks agree on, for the handlers that decide by it."""

import math
import warnings
from collections.abc import Callable
from fractions import Fraction
from numbers import Integral, Real
from typing import Any

import torch
from ignite.engine import Engine

from ...distributed.backends.torch.dtensors import gathered, is_dtensor
from ...distributed.errors import table_by_rank
from ...distributed.exchange.channel import Channel
from .lockstep import gather_at_event
from .results import value_of

ScoreSource = str | Callable[[Engine], Any]
"""A metric's name, or a function of the engine."""


def check_score_source(source: Any) -> ScoreSource:
    if not (isinstance(source, str) or callable(source)):
        raise TypeError(f"score_function must be a metric's name or a function of the engine, got {source!r}")
    return source


def metric_named(name: str, engine: Engine) -> Any:
    if name not in engine.state.metrics:
        raise ValueError(f"The engine has no metric {name!r}. It has {list(engine.state.metrics)}.")
    return engine.state.metrics[name]


class Scorer:
    def __init__(self) -> None:
        self._has_warned = False

    def agree(self, source: ScoreSource, engine: Engine, channel: Channel, tag: str) -> float:
        """The ranks' common score, or else their mean. Whole scores stay ints."""
        with channel.guard(tag):
            own = _read(check_score_source(source), engine)
        scores = gather_at_event(engine, channel, tag, own)
        if len(set(map(repr, scores))) == 1:
            return scores[0]
        if not self._has_warned:
            self._has_warned = True
            table = table_by_rank(dict(enumerate(map(repr, scores[:8]))))
            warnings.warn(
                f"The ranks have different scores in {tag}, so it uses their mean:{table}", stacklevel=1
            )
        if all(map(math.isfinite, scores)):
            return float(sum(map(Fraction, scores)) / len(scores))
        return sum(scores)


def _read(source: ScoreSource, engine: Engine) -> float:
    score = value_of(metric_named(source, engine) if isinstance(source, str) else source(engine))
    if isinstance(score, torch.Tensor) and score.numel() == 1:
        score = (gathered(score) if is_dtensor(score) else score).item()
    if not isinstance(score, Real):
        raise TypeError(f"The score must be one number, got {score!r}")
    return int(score) if isinstance(score, Integral) else float(score)
