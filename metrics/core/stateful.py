"""What a metric does with its state as a whole: match it across ranks, save it, merge it and copy it."""

import copy
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from types import MethodType
from typing import Any, TypeVar

import numpy as np
import torch
from ignite.metrics import Metric as IgniteMetric

from ...common.nested import map_leaves, spell
from ...common.protocols import NoStateError
from ...distributed.discovery import channel_of, is_local
from ...distributed.errors import MismatchError
from . import ignite_style, saved_attributes, saving
from .identity import Identity, name_the_cure
from .ignite_base import EngineMetric
from .overrides import overrides
from .saved_attributes import Change
from .state import Snapshot, State, merge_states

AnyMetric = TypeVar("AnyMetric", bound="StatefulMetric")


class StatefulMetric(EngineMetric):
    """Its state is its statistics, and any attributes that its class lists as for ignite."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        metric = super().__new__(cls)
        # Here, since a subclass may use them before it calls the constructor, or never call that.
        vars(metric).update(_metric_identity=Identity(cls, args, kwargs), _rank_state=State())
        return metric

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ignite_style.replace_ignites_decorator(cls)

    def named(self: AnyMetric, name: str) -> AnyMetric:
        """Gives this metric a name by which the ranks match it, and returns it.

        Without a name, a metric that is not attached is matched by the line that built it and by how many
        metrics that line had built before. That mixes up metrics which are built when a key is first seen,
        since ranks meet the keys in different orders. So name each after its key. Every rank must still
        build all of them, and compute them in the same order.

        Arithmetic and groups may be named as a whole, or through all their members. The name also covers
        metrics that this one's constructor built. A `RunningAverage` inside a group needs its own name. A
        copy of the metric has no name.
        """
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, got {name!r}")
        self._metric_identity.name = str(name)
        self._stop_matching_by_line()
        # What its constructor built is its own. What it was given may serve other metrics too.
        for keys, inner in saved_attributes.metrics_in(vars(self)):
            is_own = (
                isinstance(inner, StatefulMetric)
                and inner._metric_identity.serial > self._metric_identity.serial
            )
            if is_own and inner._metric_identity.name is None:
                StatefulMetric.named(inner, f"{name}.{keys[0]}{spell(keys[1:])}")
        return self

    def merge(self: AnyMetric, other: IgniteMetric) -> AnyMetric:
        """Adds the samples that ``other`` has on this rank, and returns this metric.

        The result has the bits of one metric that saw all the samples. It does not communicate, and
        ``other`` stays as it was. A merge that is refused changes nothing.

        >>> from instep.metrics import Accuracy
        >>> first, second = Accuracy(), Accuracy()
        >>> first.update(([1], [1]))
        >>> second.update(([1, 0, 0], [0, 1, 0]))
        >>> first.merge(second).compute()
        0.5

        Groups merge member by member, by key. A `RunningAverage` cannot merge. A subclass that has its own
        ``state_dict`` needs its own ``merge``.

        Args:
            other: A metric with the same class, arguments and form of input. If it has loaded a saved
                state, every rank must merge it, and that state then counts once.
        """
        for change in self._prepare_merge(other):
            change()
        return self

    def state_dict(self) -> "OrderedDict[str, Any]":
        """Returns the state of all ranks together. Every rank must call it.

        The state loads at any world size, and in every later release. A pickled metric, in contrast, loads
        only in the release that pickled it.
        """
        if not (self._has_terms() or self._listed_attributes()):
            raise NoStateError(
                f"{type(self).__name__} keeps its state outside terms(), so it needs its own state_dict, "
                "or the names of its attributes in _state_dict_all_req_keys"
            )
        return self._pack(self._over_all_ranks("state_dict").to_plain() if self._has_terms() else None)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replaces the metric's samples with a saved state. Load it on every rank: it still counts once.

        Raises:
            ValueError: If a metric of another class, or with other arguments, saved it.
        """
        if saving.is_ignites(state_dict):
            by_rank = saving.ranks_in_ignites(state_dict)
            load_attributes = saved_attributes.prepare_load(self, saved_attributes.from_ignite(self, by_rank))
            self._load_ignites(by_rank)
        else:
            saving.check(self._metric_identity, state_dict)
            load_attributes = saved_attributes.prepare_load(self, state_dict.get("attributes"))
            self._load_content(state_dict)
        load_attributes()

    def _own_state(self) -> State:
        return self._rank_state

    def _start_from(self, state: State) -> None:
        self._rank_state = state

    def _awaits_compute(self) -> bool:
        """An ``update`` without a decorator does not tell, but what it has summed does."""
        told = self._rank_state.awaits_compute
        return ignite_style.has_summed_anything(self) if told is None else told

    def _expect_no_compute(self) -> None:
        """Another metric has its samples too, so its line need not warn that it is left waiting."""
        self._rank_state.awaits_compute = False

    def _describe(self) -> str:
        return str(self._metric_identity)

    def _name_in_reports(self) -> str:
        return type(self).__name__

    def _tag(self, doing: str) -> str:
        return self._metric_identity.tag(f"{doing} of {self._describe()}")

    def _over_all_ranks(self, doing: str) -> Snapshot:
        return self._rank_state.merged or merge_over_ranks([self], self._tag(doing))[0]

    def _is_saved_with_run(self) -> bool:
        return not is_local(self._group)

    def _pack(self, content: Any) -> "OrderedDict[str, Any]":
        state_dict = saving.pack(self._metric_identity, content)
        if self._listed_attributes():
            state_dict["attributes"] = saved_attributes.save(self)
        return state_dict

    def _load_content(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict["content"] is not None:
            self._start_from(saving.state_in(state_dict))

    def _load_ignites(self, by_rank: Sequence[Mapping[str, Any]]) -> None:
        """Listed attributes load by themselves. But ignite's rounded totals cannot become statistics."""
        if self._keeps_state_itself() and self._listed_attributes():
            return
        loaded = vars(self).keys() & self._listed_attributes()
        if saving.has_samples([each[name] for each in by_rank for name in each.keys() - loaded]):
            saving.warn_of_ignites(self._metric_identity)
        else:
            self._start_from(State())

    def _prepare_merge(self, other: Any) -> list[Change]:
        """Raises if the two cannot merge, and otherwise returns the changes that merge them."""
        kind = type(self).__name__
        if not isinstance(other, StatefulMetric):
            raise TypeError(f"{kind} merges with an instep metric, got {other!r}")
        if other is self:
            raise ValueError(f"{kind} cannot merge with itself: each sample would count twice")
        if overrides(type(self), "state_dict") and not overrides(type(self), "merge"):
            raise TypeError(f"{kind} has its own state_dict, so it needs its own merge for what that saves")
        self._metric_identity.check_like(
            other._metric_identity.kind, other._metric_identity.configuration, "other", "merge"
        )
        merge_attributes, inner = saved_attributes.prepare_merge(self, other)
        changes = [merge_attributes, *prepare_merges(inner, kind), other._expect_no_compute]
        if not self._has_terms():
            return changes
        own, theirs = self._own_state(), other._own_state()
        own.check_layout(theirs.layout, kind, "the other")
        both = own.plus(theirs, shares_restored=channel_of(other._group).size > 1)
        return [partial(self._start_from, both), *changes]

    def __getstate__(self) -> dict[str, Any]:
        self._rank_state.release_feeds()
        return dict(vars(self))

    def __setstate__(self, d: dict[str, Any]) -> None:
        vars(self).update(d)
        self._metric_identity = self._metric_identity.for_copy(self)
        self._expect_no_compute()

    def __copy__(self) -> Any:
        """An independent metric with the same samples. Functions and models are shared."""
        return _copy(self, {})


def merge_over_ranks(metrics: Sequence[StatefulMetric], tag: str) -> list[Snapshot]:
    """One exchange, for metrics that have one group."""
    channel, names = channel_of(metrics[0]._group), [each._name_in_reports() for each in metrics]
    with channel.guard(tag):
        states = [each._own_state() for each in metrics]
    try:
        return merge_states(states, names, tag, channel)
    except MismatchError as error:
        name_the_cure(error)
        raise


def prepare_merges(pairs: Iterable[tuple[Any, Any]], owner: str) -> list[Change]:
    """For the metrics inside another, each with the one that it is to merge."""
    changes: list[Change] = []
    for own, theirs in dict.fromkeys(pairs):
        if not isinstance(own, StatefulMetric):
            raise TypeError(f"{owner} cannot merge ignite's {type(own).__name__}")
        changes += (
            [partial(own.merge, theirs)] if overrides(type(own), "merge") else own._prepare_merge(theirs)
        )
    return changes


def stand_in_for(metric: AnyMetric) -> AnyMetric:
    """A copy without samples, which ranks neither count nor match. Its leaves are handed merged states."""
    return _copy(metric, {}, is_stand_in=True)


def _copy(value: Any, copies: dict[int, Any], is_stand_in: bool = False) -> Any:
    if isinstance(value, MethodType) and id(value.__self__) in copies:
        return MethodType(value.__func__, copies[id(value.__self__)])
    if is_stand_in and isinstance(value, State | Identity):
        return State() if isinstance(value, State) else value.for_stand_in()
    if isinstance(value, State | np.ndarray | set):
        return copy.deepcopy(value)
    if isinstance(value, torch.Tensor):
        return value if isinstance(value, torch.nn.Parameter) else value.clone()
    if not isinstance(value, IgniteMetric):
        return value
    # An operand that is used twice stays one metric.
    if id(value) not in copies:
        copies[id(value)] = twin = object.__new__(type(value))
        state = map_leaves(partial(_copy, copies=copies, is_stand_in=is_stand_in), value.__getstate__())
        (vars(twin).update if is_stand_in else twin.__setstate__)(state)
    return copies[id(value)]
