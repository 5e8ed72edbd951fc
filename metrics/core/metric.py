"""The base class. A metric is its per-sample terms and its formula; the rest is done here."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from ignite.exceptions import NotComputableError

from ...common.arguments import identity
from ...distributed.discovery import GroupLike, channel_of, is_local
from ...distributed.errors import describe_error
from ..statistics import Statistic
from . import identity as identities
from . import results
from . import saving as saved
from .feed import Feed
from .ignite_base import EngineMetric
from .inputs import Batch, Inputs, Pairs
from .state import Snapshot, State, merge_states

Terms = Mapping[str, Statistic]
Totals = SimpleNamespace
Device = str | torch.device


class Metric(EngineMetric):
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

    Args:
        output_transform: Picks this metric's input out of the engine's output.
        device: Where tensor results are put. State stays where the inputs are.
        skip_unrolling: The output's lists are not lists of samples, but a model's several outputs.
        metrics_result_mode: Whether a dict result is "flatten"-ed into the engine's metrics, kept
            under its name ("named"), or "both".
        group: The ranks to merge over. By default `world()`, as it is at each ``compute``.

    Attributes:
        inputs: What the metric accepts, and what `terms` gets.
        num_samples: How many samples, on all ranks, the last result covered. None before the first.
    """

    inputs: Inputs = Pairs()
    num_samples: int | None = None
    _configuration: dict[str, str]
    _takes_common_terms = True
    """If not, `terms` gives the count and the flags itself."""
    _leaves_out_nan = False
    """The result is a table of counts, from which samples with NaN are missing."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        metric = super().__new__(cls)
        metric._configuration = identities.configuration(cls, args, kwargs)
        return metric

    def __init__(
        self,
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        metrics_result_mode: str = "both",
        *,
        group: GroupLike = None,
    ) -> None:
        self._group = group
        self._set_origin(identities.construction_site())
        self._feed: Feed | None = None
        self._feeds_heard: dict[Feed, None] = {}
        self._state = State()
        self._merged: Snapshot | None = None
        self._saw_nan = False
        super().__init__(output_transform, device, skip_unrolling, metrics_result_mode)

    def terms(self, batch: Any) -> Terms:
        """What each sample adds, as named statistics. It must depend on that sample alone."""
        raise NotImplementedError(f"{type(self).__name__} must define terms(self, batch)")

    def formula(self, total: Totals) -> Any:
        """The result, from ``total.count`` and the merged statistics. A Fraction is then rounded."""
        raise NotImplementedError(f"{type(self).__name__} must define formula(self, total)")

    def reset(self) -> None:
        """Forgets all samples."""
        self._start_from(None)

    def update(self, output: Any) -> None:
        """Adds a batch, without waiting for ranks or devices. A wrong shape raises and changes nothing."""
        (self._feed or self._own_feed()).add(output)

    def compute(self) -> Any:
        """The result over all ranks, which must all call it. The state stays as it was."""
        result = self.formula(self._total(type(self).__name__))
        if self._saw_nan and not self._leaves_out_nan:
            result = results.spoil(result)
        return results.finish(result, self._device)

    def state_dict(self) -> "OrderedDict[str, Any]":
        """The state of all ranks, which must all call it. It loads at any world size."""
        return self._saved(lambda: self._merged or self._merge([self], "state_dict")[0])

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Every rank loads the same state, and it counts once."""
        self._start_from(
            Snapshot.from_plain(saved.load(type(self).__name__, self._configuration, state_dict))
        )

    def _total(self, name: str) -> Totals:
        """The merged statistics. Bad values raise or warn in that name."""
        merged = self._merged or self._merge([self], "compute")[0]
        self._saw_nan = results.report_flags(name, merged)
        total = Totals(**merged.values())
        if not getattr(total, "count", 0):
            raise NotComputableError(f"{name} has no samples on any rank")
        self.num_samples = total.count
        return total

    def _state_dict_per_rank(self) -> "OrderedDict[str, Any]":
        """For ignite's own containers, which keep a state for each rank."""
        self._fold_held()
        state = self._saved(lambda: self._state.snapshot(with_restored=False))
        state["restored"] = self._state.restored and self._state.restored.to_plain()
        return state

    def _load_state_dict_per_rank(self, state_dict: Mapping[str, Any]) -> None:
        self.load_state_dict(state_dict)
        restored = state_dict["restored"]
        self._state.carried, self._state.restored = (
            self._state.restored,
            restored and Snapshot.from_plain(restored),
        )

    def _saved(self, snapshot: Callable[[], Snapshot]) -> "OrderedDict[str, Any]":
        if type(self).terms is Metric.terms:
            raise TypeError(
                f"{type(self).__name__} keeps its state outside terms(), so it needs its own state_dict"
            )
        return saved.save(type(self).__name__, self._configuration, snapshot().to_plain())

    def _merge(self, metrics: Sequence["Metric"], verb: str) -> list[Snapshot]:
        """One exchange, in this metric's name, for metrics that have one group."""
        channel = channel_of(metrics[0]._group)
        tag = f"{verb} of {self._describe()}, " + (
            f"built in {self._origin}" if self._attached_as is None else f"attached as {self._attached_as!r}"
        )
        with channel.guard(tag):
            for metric in metrics:
                metric._fold_held()
        names = [f"{type(metric).__name__}{f' ({i + 1})' if i else ''}" for i, metric in enumerate(metrics)]
        return merge_states([metric._state for metric in metrics], names, tag, channel)

    def _describe(self) -> str:
        return f"{type(self).__name__}({', '.join(map('='.join, self._configuration.items()))})"

    def _set_origin(self, site: str) -> None:
        self._origin = site if is_local(self._group) else identities.numbered(site, self._group)

    def __setstate__(self, d: dict[str, Any]) -> None:
        # A copy is a metric of its own, and must not be taken for its original in an exchange.
        vars(self).update(d)
        self._set_origin(f"a copy from {self._origin}")

    def _start_from(self, restored: Snapshot | None) -> None:
        if self._feed is not None:
            self._feed.discard()
        # What a group's feed holds belongs to the other members too.
        for feed in self._feeds_heard:
            feed.release()
        self._feeds_heard = {}
        self._state = State(restored)

    def _own_feed(self) -> Feed:
        self._feed = self._feed or Feed(self.inputs, [self])
        return self._feed

    def _fold_held(self) -> None:
        for feed in self._feeds_heard:
            feed.fold_held()

    def _check_layout(self, layout: str) -> None:
        if self._state.layout not in (None, layout):
            raise ValueError(
                f"{type(self).__name__} has had {self._state.layout} so far, but this batch has {layout}"
            )

    def _listen_to(self, feed: Feed, layout: str) -> None:
        self._feeds_heard[feed] = None
        self._state.layout = layout

    def _fold(self, batch: Batch) -> None:
        common = batch.common_terms if self._takes_common_terms else {}
        self._state.add({**common, **self.terms(batch)})

    def _lose_samples(self, cause: BaseException) -> None:
        self._state.loss = f"{type(self).__name__} lost samples to {describe_error(cause)}"
