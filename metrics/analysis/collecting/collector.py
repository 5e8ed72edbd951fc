"""The base of a wrapper's parts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from ....common.results import Key
from ....distributed.discovery import GroupLike
from ...core import results
from ...core.metric import Metric
from ...core.state import Snapshot, State
from .columns import Codes, Role, Use, as_column
from .locating import Locator
from .routes import Delivery, Route

MOST_SLICES = 10_000


class View(Protocol):
    """What a collector has of all ranks, or of some of their samples."""

    @property
    def num_samples(self) -> int: ...

    @property
    def saw_nan(self) -> bool: ...

    def split(self) -> Mapping[Key, "View"]:
        """By the outermost slice."""
        ...

    def snapshot(self) -> Snapshot:
        """For the metric, once no slices are left."""
        ...


class Columns(NamedTuple):
    """Of one batch.

    Attributes:
        values: For each `Use` that has a column.
        kinds: In words, what the keys are: "strings", "ints" or "bools".
    """

    values: dict[Use, torch.Tensor]
    kinds: dict[Use, str]


class Collector(Metric):
    """Keeps a wrapper's samples for the metric at the end of one route, which itself stays as it was.

    It is a metric, so it is saved, merged and matched across ranks as any other.
    """

    _reads_columns = True
    _takes_common_terms = False

    def __init__(self, route: Route, group: GroupLike) -> None:
        self._route, self._uses = route, [step for step in route if isinstance(step, Use)]
        self._locator = Locator()
        self._given: View | None = None
        own, theirs = self._metric_identity, self._metric._metric_identity
        own.kind = f"{theirs.kind} by {' and '.join(map(str, self._uses))}"
        own.arguments, own.collections = theirs.arguments, theirs.collections
        super().__init__(group=group)
        if theirs.name is not None:
            self.named(theirs.name)

    @property
    def _metric(self) -> Metric:
        return self._route[-1]

    @property
    def _leaves_out_nan(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self._metric._leaves_out_nan

    def read_columns(self, delivery: Delivery) -> Columns:
        columns = Columns({}, {})
        for place, use in enumerate(self._route, 1):
            if isinstance(use, Use) and use.column is not None:
                values = delivery.column(self._route[:place])
                if use.role is Role.WEIGHT:
                    columns.values[use] = as_column(values, use.name)
                else:
                    columns.values[use], columns.kinds[use] = self._codes.read(values, use.name)
        return columns

    def take_as_before(self, output: Any) -> bool:
        """Adds an output that is like the last one, if it knows a shorter way for that."""
        return False

    def prepare(
        self, delivery: Delivery, columns: Columns, count: int | None
    ) -> tuple[int, Callable[[], None]]:
        """Raises for a bad batch. Otherwise it returns its number of samples, and the change that adds them.

        ``count`` is that number, if a column or another collector has told it.
        """
        raise NotImplementedError

    def view(self) -> View:
        """In a stand-in, what it was given. Otherwise that of all ranks, whose bad values raise or warn."""
        view = self._given
        if view is None:
            merged = self._over_all_ranks("compute")
            self._rank_state.awaits_compute = False
            results.report_flags(self._name_in_reports(), merged)
            view = self._view_in(merged.values())
        self.num_samples, self._rank_state.saw_nan = view.num_samples, view.saw_nan
        return view

    def _view_in(self, statistics: dict[str, Any]) -> View:
        raise NotImplementedError

    def _are_wanted(self, columns: Sequence[Any]) -> np.ndarray:
        """Which samples no wrapper leaves out by its key. It takes a column on the host for each."""
        wanted = np.ones(len(columns[0]), bool)
        for use, column in zip(self._uses, columns, strict=True):
            if use.only is not None:
                wanted &= self._codes.are_among(np.asarray(column), use.only)
        return wanted

    def _name_in_reports(self) -> str:
        return type(self._metric).__name__

    def _has_terms(self) -> bool:
        return True

    def _start_from(self, state: State) -> None:
        super()._start_from(state)
        self._codes = Codes()

    def _check_layout(self, layout: str) -> None:
        self._rank_state.check_layout(layout, self._name_in_reports())

    def _check_slices(self, count: int) -> None:
        if count > MOST_SLICES:
            raise ValueError(
                f"BySlice takes at most {MOST_SLICES:,} slices, and has met {count:,}. Does its column hold "
                "ids? For each sample's own result, use per_sample."
            )


def in_words(kinds: Mapping[Use, str]) -> str:
    """For the end of a layout."""
    return f"keys that are {' and '.join(kinds.values())}" if kinds else ""
