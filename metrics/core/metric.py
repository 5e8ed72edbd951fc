"""The base class. A metric is its inputs, its per-sample terms and its formula."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from ignite.exceptions import NotComputableError

from ...common.arguments import identity
from ...distributed.discovery import GroupLike, channel_of
from ..statistics import Statistic
from . import attributes, results, saving
from .feed import Feed
from .identity import Identity, naming_the_cure
from .ignite_base import EngineMetric
from .inputs import Inputs, Pairs
from .overrides import is_overridden
from .state import Snapshot, State, merge_states

Terms = Mapping[str, Statistic]
Totals = SimpleNamespace
Device = str | torch.device
AnyMetric = TypeVar("AnyMetric", bound="Metric")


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
        num_samples: How many samples, on all ranks, the last result covered. None before the first.
    """

    inputs: Inputs = Pairs()
    ignored_arguments: tuple[str, ...] = ()
    num_samples: int | None = None
    _has_parts = False
    _takes_common_terms = True
    """If not, `terms` gives the count and the flags itself."""
    _leaves_out_nan = False
    """The result is a table of counts, from which samples with NaN are missing."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        metric = super().__new__(cls)
        vars(metric).update(_identity=Identity(cls, args, kwargs), _rank_state=State(), _feed=None)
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
        self._identity.note_origin(self)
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
        (self._feed or self._own_feed()).add(output)

    def compute(self) -> Any:
        """The result over all ranks, which must all call it. The state stays as it was."""
        result = self.formula(self._merged_totals(type(self).__name__))
        if self._rank_state.saw_nan and not self._leaves_out_nan:
            result = results.spoil(result)
        return results.finish(result, self._device)

    def named(self: AnyMetric, name: str) -> AnyMetric:
        """Returns this metric, which ranks now match by that name, and not by the line that built it.

        Name the metrics that are built on first sight of a key, since ranks meet keys in different orders.
        """
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, got {name!r}")
        self._identity.name = str(name)
        return self

    def merge(self: AnyMetric, other: "Metric") -> AnyMetric:
        """Adds the samples that a metric like this one has on this rank, and returns this one.

        It does not communicate, and ``other`` stays as it was.

        >>> from instep.metrics import Accuracy
        >>> first, second = Accuracy(), Accuracy()
        >>> first.update(([1], [1]))
        >>> second.update(([1, 0, 0], [0, 1, 0]))
        >>> first.merge(second).compute()
        0.5
        """
        self._prepare_merge(other)()
        return self

    def state_dict(self) -> "OrderedDict[str, Any]":
        """The state of all ranks, which must all call it. It loads at any world size."""
        if not (self._has_terms() or self._saved_attributes()):
            raise TypeError(
                f"{type(self).__name__} keeps its state outside terms(), so it needs its own state_dict, "
                "or the names of its attributes in _state_dict_all_req_keys"
            )
        return self._pack(self._over_all_ranks("state_dict").to_plain() if self._has_terms() else None)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Every rank loads the same state, and it counts once."""
        names = self._saved_attributes()
        if saving.is_ignites(state_dict):
            attributes.prepare_load(self, names, attributes.from_ignite(self, names, state_dict))()
            if self._has_terms() or not names:
                saving.warn_of_ignites(self._identity)
            return
        content = saving.unpack(self._identity, state_dict)
        load_attributes = attributes.prepare_load(self, names, state_dict.get("attributes"))
        if content is not None:
            self._start_from(saving.state_in(state_dict))
        load_attributes()

    def __setattr__(self, name: str, value: Any) -> None:
        # Batches that are held must meet `terms` with the attributes as they were at their update.
        if is_overridden(self, "terms"):
            self._rank_state.release_feeds()
        super().__setattr__(name, value)

    def _check_layout(self, layout: str) -> None:
        self._rank_state.check_layout(layout, type(self).__name__)

    def _own_feed(self) -> Feed:
        self._feed = self._feed or Feed(self.inputs, [self])
        return self._feed

    def _own_state(self) -> State:
        return self._rank_state

    def _start_from(self, state: State) -> None:
        if self._feed is not None:
            self._feed.discard()
        # What a group's feed holds belongs to the other members too.
        self._rank_state.release_feeds()
        self._rank_state = state

    def _has_terms(self) -> bool:
        return type(self).terms is not Metric.terms

    def _awaits_compute(self) -> bool:
        return self._rank_state.awaits_compute

    def _describe(self) -> str:
        return str(self._identity)

    def _over_all_ranks(self, doing: str) -> Snapshot:
        return self._rank_state.merged or merge_over_ranks([self], self, doing)[0]

    def _merged_totals(self, name: str) -> Totals:
        """The statistics of all ranks. Bad values raise or warn in that name."""
        merged, state = self._over_all_ranks("compute"), self._rank_state
        state.awaits_compute = False
        state.saw_nan = results.report_flags(name, merged)
        total = Totals(**merged.values())
        if not getattr(total, "count", 0):
            raise NotComputableError(f"{name} has no samples on any rank")
        self.num_samples = total.count
        return total

    def _pack(self, content: Any) -> "OrderedDict[str, Any]":
        state_dict = saving.pack(self._identity, content)
        if names := self._saved_attributes():
            tag = self._identity.tag(f"state_dict of the attributes of {self._describe()}")
            state_dict["attributes"] = attributes.save(self, names, channel_of(self._group), tag)
        return state_dict

    def _prepare_merge(self, other: Any) -> Callable[[], None]:
        """Raises if the two cannot merge, and otherwise returns the function that merges them."""
        self._check_mergeable(other)
        merged_attributes = attributes.merged(self, other, self._saved_attributes())
        if not (merged_attributes or self._has_terms()):
            raise TypeError(
                f"{type(self).__name__} has neither terms nor sync_all_reduce, so it cannot merge"
            )
        own, theirs = self._own_state(), other._own_state()
        own.check_layout(theirs.layout, type(self).__name__, "the other")
        both = own.plus(theirs, shares_restored=channel_of(other._group).size > 1)

        def merge() -> None:
            self._start_from(both)
            vars(self).update(merged_attributes)

        return merge

    def _check_mergeable(self, other: Any) -> None:
        if not isinstance(other, Metric):
            raise TypeError(f"{type(self).__name__} merges with an instep metric, got {other!r}")
        if other is self:
            raise ValueError(f"{type(self).__name__} cannot merge with itself: each sample would count twice")
        self._identity.check_like(other._identity.kind, other._identity.configuration, "other", "merge")


def merge_over_ranks(metrics: Sequence[Metric], owner: Metric, doing: str) -> list[Snapshot]:
    """One exchange, in the owner's name, for metrics that have one group."""
    tag = owner._identity.tag(f"{doing} of {owner._describe()}")
    states, names = [each._own_state() for each in metrics], [type(each).__name__ for each in metrics]
    with naming_the_cure():
        return merge_states(states, names, tag, channel_of(metrics[0]._group))
