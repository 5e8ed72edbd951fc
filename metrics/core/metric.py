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
    """The base class of every metric, and of your own.

    Attach a metric to an engine, or call `update` with each batch and then `compute`. Given the same
    per-sample predictions, the result has the same bits on every rank, at any world size and batch size.

    To write a metric, define `terms` and `formula`. It needs no ``reset`` and no distributed code:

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

    A subclass may instead define ``reset``, ``update`` and ``compute``, as for ignite. See
    `sync_all_reduce`.

    Arithmetic, indexing and a tensor's methods make new metrics that share their operands, as in
    ``100 * accuracy``, ``precision[1]`` and ``cm.diag()``. See `MetricsLambda`. ``copy.copy`` gives an
    independent metric with the same samples, which shares functions and models with the original.

    Args:
        output_transform: A function that picks this metric's input out of the engine's output. As in
            ignite, it is not applied when you call `update` yourself.
        device: Where results that are tensors are put. The state stays on the device of the inputs, except
            that stored samples move to the host in pieces of about 16 MiB, without waiting for the device.
        skip_unrolling: Set it if the lists in the output are a model's several outputs, and not lists of
            samples.
        metrics_result_mode: How a result that is a dict goes into ``engine.state.metrics``. "flatten"
            writes each entry under its own key, "named" writes the dict under the metric's name, and
            "both" does both.
        group: The ranks whose samples the result covers. The default is `world`, looked up at each
            `compute`. With `local`, the metric covers this rank alone and never communicates.

    Attributes:
        num_samples: How many samples, on all ranks together, the last result covered. It is None before the
            first result.
        inputs: In a subclass, an `Inputs` that says what `update` accepts and what `terms` gets. The
            default is `Pairs`.
        ignored_arguments: In a subclass, the names of constructor arguments that make no difference to the
            state, such as "verbose". Ranks and saved states must agree on the others. It adds to the
            lists of the base classes.
        terms_are_per_sample: In a subclass, True declares that every term has the same number of rows for
            each sample, in the order of the samples. `Weighted` and `Bootstrap` need that, and
            `check_metric` verifies it. A subclass with its own `terms` or ``inputs`` must declare it again.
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
    """Set by analysis/per_sample.py, which needs subclasses of this one and so cannot be imported here."""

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
        """Returns what each sample of the batch adds to the metric, as a dict of names and statistics.

        A sample's terms must depend on that sample alone. The batch need not be the one that `update` was
        given, since small batches are joined first.

        Args:
            batch: What ``inputs`` has made of the samples. By default it is a `PairBatch`, which has
                ``y_pred``, ``y`` and ``error`` in float64.
        """
        raise NotImplementedError(f"{type(self).__name__} must define terms(self, batch)")

    def formula(self, total: Totals) -> Any:
        """Returns the result, from the totals over all ranks. Each ``Fraction`` in it is then rounded once.

        Args:
            total: Has an attribute for each statistic that `terms` named, and ``count``, the number of
                samples.
        """
        raise NotImplementedError(f"{type(self).__name__} must define formula(self, total)")

    def reset(self) -> None:
        """Forgets all samples. An attached metric does this at the start of each epoch, by default."""
        self._start_from(State())

    def update(self, output: Any) -> None:
        """Adds a batch of samples. It does not communicate, and does not wait for the device.

        You may overwrite the inputs as soon as it returns, even those in pinned memory. A wrong shape or
        dtype raises at once, and leaves the metric as it was. Bad values are reported by `compute`. A few
        metrics do wait for the device, and their docstrings or the :doc:`catalogue </reference/catalogue>`
        say so.

        Args:
            output: Usually ``(y_pred, y)``. Each may be a tensor of any float or integer dtype, a NumPy
                array, or a list with a value for each sample.
        """
        feed = self._feed or self._own_feed()
        feed.push(feed.accept(output))

    def compute(self) -> Any:
        """Returns the result for the samples of all ranks. Every rank must call it, even one without samples.

        The ranks communicate once. The state stays as it was, so more updates may follow.

        If an input held NaN, a float result is NaN and a table of counts leaves that sample out. A warning
        says which ranks had how many.

        Raises:
            NotComputableError: If no rank has a sample.
            ValueError: If any rank was given bad values, such as labels out of range. All ranks raise it,
                with that rank and one of the values, until the metric is reset.
            MismatchError: If the ranks are not computing the same metric. See `named`.
        """
        result = self.formula(self._merged_totals(type(self).__name__))
        if self._rank_state.saw_nan and not self._leaves_out_nan:
            result = results.spoil(result)
        return results.finish(result, self._device)

    def per_sample(self, output: Any) -> Any:
        """Returns each sample's own result, as a float64 tensor with a row for each, or a dict of those.

        It takes an engine's output and applies ``output_transform``, so it can serve as a column of
        `Predictions`. It does not communicate, and does not change the metric. A sample without a result,
        such as one whose target is ignored, gets NaN. It takes no DTensors.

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
