"""The base class. A metric is its inputs, its per-sample terms and its formula."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from ignite.exceptions import NotComputableError

from ...common.arguments import identity
from ...distributed.discovery import GroupLike
from ..statistics import Statistic
from . import results
from .feed import Feed, fold_before_setattr
from .inputs import Inputs, Pairs
from .overrides import overrides
from .state import State
from .stateful import StatefulMetric

Terms = Mapping[str, Statistic]
Totals = SimpleNamespace
Device = str | torch.device


class Metric(StatefulMetric):
    """Subclass it and write `terms` and `formula`. The result is the same at any world size.

    >>> from instep.metrics.statistics import Sum
    >>> class MeanCubedError(Metric):
    ...     def terms(self, batch):
    ...         return {"cubes": Sum(batch.error * batch.error * batch.error)}
    ...     def formula(self, total):
    ...         return total.cubes / total.count
    >>> metric = MeanCubedError()
    >>> metric.update(([0.0, 1.0], [1.0, 3.0]))
    >>> metric.compute(), metric.num_samples
    (4.5, 2)

    A subclass may instead write ``reset``, ``update`` and ``compute`` as for ignite: see `sync_all_reduce`.

    Args:
        output_transform: Picks this metric's input out of the engine's output.
        device: Where tensor results are put. State stays where the inputs are.
        skip_unrolling: The output's lists are not lists of samples, but a model's several outputs.
        metrics_result_mode: Whether a dict result is "flatten"-ed into the engine's metrics, kept
            under its name ("named"), or "both".
        group: The ranks to merge over. By default `world()`, as it is at each ``compute``.

    Attributes:
        inputs: What the metric accepts, and what `terms` gets.
        ignored_arguments: A subclass lists here the arguments of its constructor that make no difference
            to its state, such as "verbose". Ranks and saved states must agree on all the others.
        terms_are_per_sample: A subclass sets it to declare that each of its terms has the same number of
            rows for each sample, in their order. `Weighted` and `Bootstrap` need that, and `check_metric`
            verifies it. It is not inherited by a class that writes `terms` anew.
        num_samples: How many samples, on all ranks, the last result covered. None before the first.
    """

    inputs: Inputs = Pairs()
    ignored_arguments: tuple[str, ...] = ()
    terms_are_per_sample: bool = False
    num_samples: int | None = None
    _feed: Feed | None = None
    _takes_common_terms = True
    """If not, `terms` gives the count and the flags itself."""
    _leaves_out_nan = False
    """The result is a table of counts, from which samples with NaN are missing."""
    _reads_tables = False
    """Its formula takes a wide `Sum` as the table of limbs, since a fraction for each element is slow."""
    _may_lack_rows = False
    """Whether its terms are per sample shows only at an update."""
    _takes_any_arguments = False
    """It may need more of an output than ``y_pred`` and ``y``, so a wrapper takes only its columns off."""
    _unfit_for: tuple[str, ...] = ()
    """The wrappers for which it has no meaning."""
    _results_by_sample: ClassVar[Callable[["Metric", Any], Any]]
    """It is built on the wrappers, which are subclasses of this one, so it enters itself."""

    def __init__(
        self,
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        metrics_result_mode: str = "both",
        *,
        group: GroupLike = None,
    ) -> None:
        if vars(self).setdefault("_group", group) is not group:
            raise TypeError(f"{type(self).__name__} sets _group, where Metric keeps its ranks. Rename it.")
        self._metric_identity.note_origin(self)
        super().__init__(output_transform, device, skip_unrolling, metrics_result_mode)

    def terms(self, batch: Any) -> Terms:
        """What each sample adds, as named statistics. It must not depend on the other samples."""
        raise NotImplementedError(f"{type(self).__name__} must define terms(self, batch)")

    def formula(self, total: Totals) -> Any:
        """The result, from ``total.count`` and the merged statistics. A Fraction is then rounded."""
        raise NotImplementedError(f"{type(self).__name__} must define formula(self, total)")

    def reset(self) -> None:
        """Forgets all samples."""
        self._start_from(State())

    def update(self, output: Any) -> None:
        """Adds a batch, without waiting for ranks or devices. A wrong shape raises and changes nothing."""
        feed = self._feed or self._own_feed()
        feed.push(feed.accept(output))

    def compute(self) -> Any:
        """The result over all ranks, which must all call it. The state stays as it was."""
        result = self.formula(self._merged_totals(type(self).__name__))
        if self._rank_state.saw_nan and not self._leaves_out_nan:
            result = results.spoil(result)
        return results.finish(result, self._device)

    def per_sample(self, output: Any) -> Any:
        """Each sample's own result, as a float64 tensor with a row for each, or a dict of such tensors.

        It takes an engine's output, and so applies ``output_transform``. It does not communicate, and
        changes nothing. A sample without a result, such as one that is ignored, has NaN.

        >>> from instep.metrics import MeanAbsoluteError
        >>> MeanAbsoluteError().per_sample(([0.0, 0.0], [1.0, -7.0])).tolist()
        [1.0, 7.0]
        """
        return Metric._results_by_sample(self, output)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if overrides(cls, "terms"):
            fold_before_setattr(cls)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_feed": None}

    def _has_terms(self) -> bool:
        return type(self).terms is not Metric.terms

    def _check_layout(self, layout: str) -> None:
        self._rank_state.check_layout(layout, type(self).__name__)

    def _own_feed(self) -> Feed:
        self._feed = self._feed or Feed(self.inputs, [self])
        return self._feed

    def _start_from(self, state: State) -> None:
        if self._feed is not None:
            self._feed.discard()
        # What a group's feed holds belongs to the other members too.
        self._rank_state.release_feeds()
        super()._start_from(state)

    def _merged_totals(self, name: str) -> Totals:
        """The statistics of all ranks. Bad values raise or warn in that name."""
        merged, state = self._over_all_ranks("compute"), self._rank_state
        state.awaits_compute = False
        state.saw_nan = results.report_flags(name, merged)
        total = Totals(**merged.values(as_tables=self._reads_tables and not overrides(type(self), "formula")))
        if not getattr(total, "count", 0):
            raise NotComputableError(f"{name} has no samples on any rank")
        self.num_samples = total.count
        return total
