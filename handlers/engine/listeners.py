"""What happens to a run outside its own events, for a handler that reports on the whole of it."""

from pathlib import Path
from typing import Any, NamedTuple, Protocol


class Resumption(NamedTuple):
    path: Path | str
    epoch: int
    iteration: int


class Evaluation(NamedTuple):
    """One run of an evaluator. ``metrics`` has each of its results once."""

    metrics: dict[str, Any]
    seconds: float
    was_terminated: bool


class BestFile(NamedTuple):
    """``position`` is the trainer's epoch and iteration when the state was taken, if there is a trainer."""

    path: Path | str
    score_name: str | None
    score: float
    position: tuple[int, int] | None


class Listener(Protocol):
    """Each rank tells its own, which must not communicate."""

    def validated(self, evaluation: Evaluation) -> None: ...

    def saved_best(self, best: BestFile) -> None: ...
