"""How a `Checkpoint` tells other handlers that it has saved or resumed."""

from collections.abc import Callable
from pathlib import Path

from ignite.engine import Engine, EventEnum
from ignite.handlers.checkpoint import CheckpointEvents

from ..engine.listeners import BestFile
from ..engine.run import Run


class ResumeEvents(EventEnum):
    RESUMED = "resumed"


def register_events(engine: Engine) -> None:
    for event in (*CheckpointEvents, *ResumeEvents):
        if not engine.has_registered_events(event):
            engine.register_events(event)


def fire_nested(engine: Engine, event: EventEnum) -> None:
    """Fires it from inside another event, whose later handlers may still ask which event they are in."""
    register_events(engine)
    outer = engine.last_event_name
    engine.fire_event(event)
    engine.last_event_name = outer


def best_file_reporter(
    engine: Engine, score_name: str | None, score: float, path_of: Callable[[], Path | str | None]
) -> Callable[[], None]:
    """Returns what to call once the file exists. It notes the step now, as a background save ends later."""
    run = Run.of(engine)
    listeners, trainer = run.audience, run if run.is_trainer else run.parent
    position = trainer and (trainer.engine.state.epoch, trainer.engine.state.iteration)

    def report() -> None:
        if listeners and (path := path_of()) is not None:
            for listener in listeners:
                listener.saved_best(BestFile(path, score_name, score, position))

    return report
