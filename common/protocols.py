"""The little that metrics and handlers know of each other. Neither imports the other."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from ignite.engine import Engine

RUN_ATTRIBUTE = "_instep_run"
"""Where the handlers keep an Engine's `Run`."""


class NoStateError(TypeError):
    """The metric has not said what its state is."""


@runtime_checkable
class SavedWithRun(Protocol):
    """What `Checkpoint` saves unasked, if it is attached to the trainer."""

    def _is_saved_with_run(self) -> bool: ...

    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None: ...


def is_training(engine: Engine) -> bool:
    """Its `Run` knows. An engine that no handler of ours has met trains if it runs for more than an epoch."""
    # vars(engine) would make Python look up all its attributes the slow way from then on.
    run = getattr(engine, RUN_ATTRIBUTE, None)
    return engine.state.max_epochs != 1 if run is None else run.is_trainer
