"""A trainer's `EarlyStopping` handlers, and whether a run that they stopped is still stopped."""

import warnings
from collections.abc import Mapping
from typing import Any

from ignite.engine import Engine

from ...early_stopping import EarlyStopping
from ...engine import internals
from ...engine.references import reachable
from ...engine.run import Run
from .attached import attached_to, restore_attached
from .parameters import of_kind


def stoppers_of(trainer: Run) -> list[EarlyStopping]:
    """Those that are found late come last, so that the others keep their numbers until then."""
    found = (each for run in (*trainer.evaluators, trainer) for each in run.handlers)
    stoppers = dict.fromkeys(each for each in found if isinstance(each, EarlyStopping))
    return sorted(stoppers, key=lambda each: _is_found_late(each, trainer))


def capture_stoppers(trainer: Run, objects: Mapping[str, Any]) -> dict[str, Any]:
    """Their states are not here: `capture_attached` saves them, unless they are in ``to_save``."""
    return {
        name: {
            "mode": each.mode,
            "has_run_out": each._has_run_out(),
            "is_guest": _is_found_late(each, trainer),
        }
        for name, each in _by_name(trainer, objects, stoppers_of(trainer)).items()
    }


class SavedStoppers:
    """Build it before anything is loaded."""

    def __init__(self, trainer: Run, objects: Mapping[str, Any], record: Mapping[str, Any]) -> None:
        self._saved, self._states = record.get("stoppers"), record["companions"]
        found_late = {name for name, saved in (self._saved or {}).items() if saved["is_guest"]}
        self._stoppers = _by_name(trainer, objects, stoppers_of(trainer))
        if found_late - self._stoppers.keys():
            self._stoppers = _by_name(trainer, objects, [*stoppers_of(trainer), *_yet_to_be_found(trainer)])
        self._threshold_modes = {each: each.threshold_mode for each in self._stoppers.values()}
        self._lost = found_late - self._stoppers.keys()
        self._with_new_mode = [
            each
            for name, each in self._stoppers.items()
            if (self._saved or {}).get(name, {}).get("mode", each.mode) != each.mode
        ]
        if self._lost:
            warnings.warn(
                "The saved run had an EarlyStopping that Checkpoint cannot find now, so its count is not "
                "restored, and a stop that it made stands. Pass trainer= to it.",
                stacklevel=1,
            )
        for each in self._with_new_mode:
            warnings.warn(f"EarlyStopping starts afresh, since its mode is now {each.mode!r}", stacklevel=1)

    def load(self) -> None:
        """After the objects in ``to_save``. The script's arguments win over the saved ones."""
        restore_attached(self._stoppers, self._states)
        for each, threshold_mode in self._threshold_modes.items():
            each.threshold_mode = threshold_mode
        for each in self._with_new_mode:
            each.reset()

    def still_stop(self) -> bool:
        """Whether an early stop stands, now that the script may have more patience, or no such handler."""
        self.load()
        if self._saved is None:
            was_their_stop = bool(self._stoppers)
        else:
            names = {name for name, saved in self._saved.items() if saved["has_run_out"]}
            was_their_stop = bool(names) and not names & self._lost
        return not was_their_stop or any(each._has_run_out() for each in self._stoppers.values())


def _by_name(trainer: Run, objects: Mapping[str, Any], stoppers: list[EarlyStopping]) -> dict[str, Any]:
    named = of_kind(objects, EarlyStopping) | attached_to(trainer, objects, stoppers)
    return {name: each for name, each in named.items() if isinstance(each, EarlyStopping)}


def _is_found_late(stopper: EarlyStopping, trainer: Run) -> bool:
    """It is on an evaluator that a user's handler runs, and met the trainer only at its first score."""
    is_validating = any(each is stopper for run in trainer.evaluators for each in run.handlers)
    has_only_followed = sum(each is stopper for each in trainer.handlers) == 1
    return (
        stopper.trainer is trainer.engine
        and has_only_followed
        and not (is_validating or stopper._is_trainer_named)
    )


def _yet_to_be_found(trainer: Run) -> list[EarlyStopping]:
    """Those on the engines that the trainer's handlers refer to."""
    roots = [("a handler", handler) for handler in internals.handlers_of(trainer.engine)]
    engines = (engine for _, engine in reachable(roots, Engine))
    found = (each for engine in engines for each in Run.of(engine).handlers)
    return [each for each in found if isinstance(each, EarlyStopping) and not each._is_trainer_named]
