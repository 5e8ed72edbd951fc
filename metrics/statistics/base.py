"""The two ways in which a statistic crosses ranks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np


class Statistic(ABC):
    """The base class of statistics: the terms of some samples, and the rule by which terms are combined.

    `Metric.terms` returns statistics, and `Metric.formula` gets the `value` of each over all ranks. To make
    your own, subclass one of the concrete statistics, such as `Sum`.
    """

    @abstractmethod
    def add_to(self, state: Any) -> Any:
        """Returns this rank's running state with these terms added. It must not wait for the device.

        Args:
            state: What the last call returned, which may be changed in place. It is None at first.
        """

    @staticmethod
    @abstractmethod
    def export(state: Any) -> Any:
        """Returns a running state as plain data on the host. The state itself stays as it was."""

    @staticmethod
    @abstractmethod
    def value(merged: Any) -> Any:
        """Returns what the formula gets, from the exported states of all ranks after they are merged."""


class Additive(Statistic):
    """Exports an int64 array, or a dict of them, which is summed over ranks."""

    @staticmethod
    def export(state: Any) -> np.ndarray:
        return state.cpu().numpy()


class Gathered(Statistic):
    """Exports any plain data, which every rank receives from every other."""

    @staticmethod
    @abstractmethod
    def merge(parts: Sequence[Any]) -> Any:
        """Combines exports into one of the same form."""
