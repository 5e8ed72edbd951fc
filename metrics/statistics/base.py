"""The two ways in which a statistic crosses ranks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np


class Statistic(ABC):
    """The terms of some samples, one row for each, and the rule by which they are combined."""

    @abstractmethod
    def add_to(self, state: Any) -> Any:
        """Returns the running state with these terms added. It is None at first, and may be changed in place.

        Must not wait for the device.
        """

    @staticmethod
    @abstractmethod
    def export(state: Any) -> Any:
        """The state on the host, as plain data. The state itself stays as it was."""

    @staticmethod
    @abstractmethod
    def value(merged: Any) -> Any:
        """What the formula gets."""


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
