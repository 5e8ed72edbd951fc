"""The base of metrics that are made of other metrics. All the parts are merged in one exchange."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeGuard

from ignite.engine import Engine
from ignite.metrics import Metric as IgniteMetric

from ...common.nested import Keys, spell
from ...distributed.discovery import is_local
from . import saving
from .metric import Metric
from .saved_attributes import Change, ignites_state_at, metrics_in
from .spelling import write_result
from .stateful import merge_over_ranks, prepare_merges

# The attributes that hold the parts, here and in ignite.
_HOLD_PARTS = ("metrics", "args", "kwargs")


class Composite(Metric):
    """Has no statistics of its own. Its parts may be ignite's metrics too, which synchronise themselves."""

    _has_parts = True
    _shares_out_samples = False
    """Each part gets only some of the samples."""
    _is_saved_whole = False
    """Inside another composite it has one state, and not one for each leaf."""

    def _parts(self) -> Sequence[IgniteMetric]:
        raise NotImplementedError

    def _combine(self) -> Any:
        """The result, from the ``compute`` of the parts."""
        raise NotImplementedError

    def _leaves(self) -> list[Any]:
        """The metrics below this one that hold state, each once however often it is used."""
        leaves = []
        for part in self._parts():
            leaves += part._leaves() if isinstance(part, Composite) else [part]
        return list(dict.fromkeys(leaves))

    def _saved_parts(self) -> list[Any]:
        saved = []
        for part in self._parts():
            is_split = isinstance(part, Composite) and not part._is_saved_whole
            saved += part._saved_parts() if is_split else [part]
        return list(dict.fromkeys(saved))

    def _our_leaves(self) -> list[Metric]:
        return [leaf for leaf in self._leaves() if isinstance(leaf, Metric)]

    @property
    def _reads_columns(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return any(map(reads_columns, self._parts()))

    def _write_result(self, engine: Engine, name: str) -> None:
        if self._reads_columns:
            write_result(engine.state.metrics, name, self.compute(), self._metrics_result_mode)
        else:
            super()._write_result(engine, name)

    def reset(self) -> None:
        for part in self._parts():
            part.reset()

    def compute(self) -> Any:
        leaves = self._our_leaves()
        with self._merged_together(leaves, "compute"):
            result = self._combine()
        # One in ignite's style may have an attribute of that name for its own rank's count.
        counts = [leaf.num_samples for leaf in leaves if not leaf._keeps_state_itself()]
        self.num_samples = max(filter(None, counts), default=None)
        return result

    def state_dict(self) -> "OrderedDict[str, Any]":
        with self._merged_together(self._our_leaves(), "state_dict"):
            return self._pack([leaf.state_dict() for leaf in self._saved_parts()])

    def _load_content(self, state_dict: Mapping[str, Any]) -> None:
        states, leaves = state_dict["content"], self._saved_parts()
        if len(states) != len(leaves):
            raise ValueError(
                f"The saved {type(self).__name__} had {len(states)} metrics, but this has {len(leaves)}"
            )
        for leaf, state in zip(leaves, states, strict=True):
            # Inside ignite's containers, release 0.1.0 saved only this rank's state of ignite's metrics.
            if type(leaf).load_state_dict is IgniteMetric.load_state_dict and not saving.is_ignites(state):
                leaf._load_state_dict_per_rank(state)
            else:
                leaf.load_state_dict(state)

    def _load_ignites(self, by_rank: Sequence[Mapping[str, Any]]) -> None:
        if not saving.has_samples(by_rank):
            self.reset()
            return
        try:
            states = {part: ignites_state_at(keys, by_rank) for keys, part in self._parts_by_place()}
        except ValueError:
            # ignite builds some metrics, such as Fbeta, of other parts.
            saving.warn_of_ignites(self._metric_identity)
            return
        for part, state in states.items():
            part.load_state_dict(state)

    def _listed_attributes(self) -> Sequence[str]:
        # The parts save themselves, also where a subclass lists them as ignite's classes do.
        return [name for name in super()._listed_attributes() if name not in _HOLD_PARTS]

    def _parts_by_place(self) -> list[tuple[Keys, Any]]:
        return metrics_in({name: vars(self).get(name) for name in _HOLD_PARTS})

    def _leaves_by_place(self) -> dict[str, Any]:
        by_place = {}
        for keys, part in self._parts_by_place():
            below = part._leaves_by_place() if isinstance(part, Composite) else {"": part}
            by_place |= {spell(keys) + place: leaf for place, leaf in below.items()}
        return by_place

    def _prepare_merge(self, other: Any) -> list[Change]:
        changes, kind = super()._prepare_merge(other), type(self).__name__
        own, theirs = self._leaves_by_place(), other._leaves_by_place()
        if own.keys() != theirs.keys():
            raise ValueError(
                f"The other {kind} has metrics at {list(theirs)}, but this has them at {list(own)}"
            )
        pairs = dict.fromkeys((own[place], theirs[place]) for place in own)
        if not len(pairs) == len(set(own.values())) == len(set(theirs.values())):
            raise ValueError(f"The other {kind} does not share its operands as this one does")
        return [*changes, *prepare_merges(pairs, kind)]

    @contextmanager
    def _merged_together(self, leaves: list[Metric], doing: str) -> Iterator[None]:
        """Hands each leaf its merged state, so that its own ``compute`` needs no exchange.

        What a leaf still exchanges itself, it does in this one's name. The outermost composite does both.
        """
        if not (leaves := [leaf for leaf in leaves if leaf._metric_identity.part_of is None]):
            yield
            return
        tag = self._tag(doing)
        by_group: dict[Any, list[Metric]] = {}
        for index, leaf in enumerate(leaves):
            leaf._metric_identity.part_of = f"part {index + 1} in {tag}"
            if leaf._has_terms():
                by_group.setdefault("local" if is_local(leaf._group) else leaf._group, []).append(leaf)
        try:
            for members in by_group.values():
                for leaf, merged in zip(members, merge_over_ranks(members, tag), strict=True):
                    leaf._rank_state.merged = merged
            yield
        finally:
            for leaf in leaves:
                leaf._metric_identity.part_of = leaf._rank_state.merged = None

    def _stop_matching_by_line(self) -> None:
        super()._stop_matching_by_line()
        for leaf in self._our_leaves():
            if not leaf._exchanges_in_update:
                leaf._stop_matching_by_line()

    def _tag(self, doing: str) -> str:
        # Only the leaves' states cross ranks, so their names, which the description has, are enough.
        doing = f"{doing} of {self._describe()}"
        is_named = all(leaf._metric_identity.name is not None for leaf in self._our_leaves())
        return doing if is_named else self._metric_identity.tag(doing)

    def _describe(self) -> str:
        parts = (
            part._describe() if isinstance(part, Metric) else type(part).__name__ for part in self._parts()
        )
        return f"{super()._describe().removesuffix('()')}[{', '.join(parts)}]"


def common_group(parts: Sequence[IgniteMetric]) -> Any:
    """The group to give a composite of these parts, so that one on `local()` is not counted as built."""
    groups = [part._group for part in parts if isinstance(part, Metric)]
    return groups[0] if groups and all(map(is_local, groups)) else None


def leaves_of(metric: IgniteMetric) -> list[Any]:
    return metric._leaves() if isinstance(metric, Composite) else [metric]


def reads_columns(metric: IgniteMetric) -> TypeGuard[Metric]:
    return isinstance(metric, Metric) and metric._reads_columns


def takes_a_feed(metric: IgniteMetric) -> TypeGuard[Metric]:
    """Whether a batch may go straight to a feed, since the metric has no ``update`` of its own."""
    return isinstance(metric, Metric) and type(metric).update is Metric.update
