"""What had been done, or decided, about the step after the last one that was completed."""

import warnings
from collections.abc import Mapping
from typing import Any

from ignite.engine import Engine, Events
from ignite.metrics import Metric
from torch.optim import Optimizer

from ....common.generators import generator_states
from ....common.nested import spell
from ....distributed.backends.base import Backend
from ...engine.phases import Phase, add_in_phase
from ...engine.progress import Progress
from .. import payload
from .differences import digest
from .observer import Observer
from .settings import settings_now

_CURE = "Stop and save at ITERATION_COMPLETED."


def capture_next_step(trainer: Engine, progress: Progress | None, observer: Observer) -> dict[str, Any]:
    """``ends_epoch`` is False, or what ``terminate_epoch`` has set."""
    if progress is None or progress.steps is None:
        return {}
    has_started = trainer.state.iteration > progress.iteration
    return {
        "has_started": has_started,
        "is_half_done": observer.stepped_for > progress.iteration,
        "ends_epoch": not has_started and trainer.should_terminate_single_epoch,
    }


class RepeatedStart:
    """Warns where the beginning of a step is repeated after a resume, and that changes the result."""

    def __init__(self, trainer: Engine) -> None:
        self._watched: tuple[Mapping[str, Any], Backend] | None = None
        self._before: dict[str, str] = {}
        add_in_phase(trainer, Events.STARTED, self._forget, Phase.CLEAR)
        add_in_phase(trainer, Events.ITERATION_STARTED, self._look, Phase.CLEAR)
        add_in_phase(trainer, Events.ITERATION_STARTED, self._compare, Phase.MEASURE)

    def expect(self, saved: Mapping[str, Any], objects: Mapping[str, Any], backend: Backend) -> None:
        if saved.get("is_half_done"):
            warnings.warn(
                "The checkpoint was saved in the middle of a step, which is now done again. What it had done "
                f"by then, such as a backward pass, counts twice. {_CURE}",
                stacklevel=1,
            )
        elif saved.get("has_started"):
            self._watched = objects, backend

    def _forget(self, trainer: Engine) -> None:
        self._watched = None

    def _look(self, trainer: Engine) -> None:
        if self._watched is not None:
            self._before = _digests(*self._watched)

    def _compare(self, trainer: Engine) -> None:
        if self._watched is None:
            return
        after, self._watched = _digests(*self._watched), None
        if changed := [name for name in after if after[name] != self._before.get(name)]:
            warnings.warn(
                "The checkpoint was saved at ITERATION_STARTED, so that event's handlers have now run twice "
                f"for one step, and have changed {' and '.join(changed)} again. {_CURE}",
                stacklevel=1,
            )


def _digests(objects: Mapping[str, Any], backend: Backend) -> dict[str, str]:
    # To ask a metric for its state takes all ranks, and to ask a loader may start it.
    states = {
        f"to_save{spell(place)}": settings_now(each) if isinstance(each, Optimizer) else each.state_dict()
        for place, each in payload.objects_in(objects)
        if not (isinstance(each, Metric) or payload.is_loader(each))
    }
    states["the random generators"] = backend.device_rng_state(), backend.shares_process or generator_states()
    return {name: digest(state) for name, state in states.items()}
