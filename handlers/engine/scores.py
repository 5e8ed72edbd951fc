"""One score that all ranks agree on, for the handlers that decide by it."""

import math
import warnings
from collections.abc import Callable
from fractions import Fraction
from numbers import Integral, Real
from typing import Any

import torch
from ignite.engine import Engine

from ...distributed.errors import table_by_rank
from ...distributed.exchange.channel import Channel

ScoreSource = str | Callable[[Engine], Any]
"""A metric's name, or a function of the engine."""


class Score:
    def __init__(self, source: ScoreSource) -> None:
        if not (isinstance(source, str) or callable(source)):
            raise TypeError(
                f"score_function must be a metric's name or a function of the engine, got {source!r}"
            )
        self.source = source
        self._has_warned = False

    def agree(self, engine: Engine, channel: Channel, tag: str) -> float:
        """The ranks' common score, or else their mean. Whole scores stay ints."""
        with channel.guard(tag):
            own = self._read(engine)
        scores = channel.gather(tag, own)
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

    def _read(self, engine: Engine) -> float:
        if not isinstance(self.source, str):
            score = self.source(engine)
        elif self.source in engine.state.metrics:
            score = engine.state.metrics[self.source]
        else:
            raise ValueError(
                f"The engine has no metric {self.source!r}. It has {list(engine.state.metrics)}."
            )
        if isinstance(score, torch.Tensor) and score.numel() == 1:
            score = score.item()
        if not isinstance(score, Real):
            raise TypeError(f"The score must be one number, got {score!r}")
        return int(score) if isinstance(score, Integral) else float(score)
