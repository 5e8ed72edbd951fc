"""The base of metrics that are made of other metrics. All the parts are merged in one exchange."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeGuard

from ignite.metrics import Metric as IgniteMetric

from ...distributed.discovery import is_local
from . import attributes, saving
from .metric import Metric, merge_over_ranks

_HOLD_PARTS = {"metrics", "args", "kwargs"}


class Composite(Metric):
    """Has no statistics of its own. Its parts may be ignite's metrics too, which synchronise themselves."""

    _has_parts = True

    def _parts(self) -> Sequence[IgniteMetric]:
        raise NotImplementedError

    def _combine(self) -> Any:
        """The result, from the ``compute`` of the parts."""
        raise NotImplementedError

    def _leaves(self) -> list[Any]:
        """The metrics below this one that hold state, each once however often it is used."""
        nested = (part._leaves() if isinstance(part, Composite) else [part] for part in self._parts())
        return list(dict.fromkeys(leaf for leaves in nested for leaf in leaves))

    def reset(self) -> None:
        for part in self._parts():
            part.reset()

    def compute(self) -> Any:
        with self._merged_together("compute"):
            result = self._combine()
        counts = [leaf.num_samples for leaf in self._leaves() if isinstance(leaf, Metric)]
        self.num_samples = max(filter(None, counts), default=None)
        return result

    def state_dict(self) -> "OrderedDict[str, Any]":
        with self._merged_together("state_dict"):
            return self._pack([leaf.state_dict() for leaf in self._leaves()])

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if saving.is_ignites(state_dict):
            saving.warn_of_ignites(self._identity)
            return
        states = saving.unpack(self._identity, state_dict)
        pairs = self._paired(states, "saved")
        load_attributes = attributes.prepare_load(
            self, self._saved_attributes(), state_dict.get("attributes")
        )
        for leaf, state in pairs:
            # Inside ignite's containers, release 0.1.0 saved only this rank's state of ignite's metrics.
            if type(leaf).load_state_dict is IgniteMetric.load_state_dict and not saving.is_ignites(state):
                leaf._load_state_dict_per_rank(state)
            else:
                leaf.load_state_dict(state)
        load_attributes()

    def _saved_attributes(self) -> list[str]:
        # The parts save themselves, also where a subclass lists them as ignite's classes do.
        return [name for name in super()._saved_attributes() if name in vars(self).keys() - _HOLD_PARTS]

    def _prepare_merge(self, other: Any) -> Callable[[], None]:
        self._check_mergeable(other)
        merges = []
        for leaf, theirs in self._paired(other._leaves(), "other"):
            if not isinstance(leaf, Metric):
                raise TypeError(f"{type(self).__name__} cannot merge ignite's {type(leaf).__name__}")
            merges.append(leaf._prepare_merge(theirs))

        def merge() -> None:
            for each in merges:
                each()

        return merge

    def _paired(self, others: Sequence[Any], whose: str) -> list[tuple[Any, Any]]:
        if len(others) != len(leaves := self._leaves()):
            raise ValueError(
                f"The {whose} {type(self).__name__} had {len(others)} metrics, but this has {len(leaves)}"
            )
        return list(zip(leaves, others, strict=True))

    @contextmanager
    def _merged_together(self, doing: str) -> Iterator[None]:
        """Hands each leaf its merged state, so that its own ``compute`` needs no exchange."""
        waiting = [leaf for leaf in self._leaves() if _has_terms(leaf) and leaf._rank_state.merged is None]
        by_group: dict[Any, list[Metric]] = {}
        for leaf in waiting:
            by_group.setdefault("local" if is_local(leaf._group) else leaf._group, []).append(leaf)
        try:
            for leaves in by_group.values():
                for leaf, merged in zip(leaves, merge_over_ranks(leaves, self, doing), strict=True):
                    leaf._rank_state.merged = merged
            yield
        finally:
            for leaf in waiting:
                leaf._rank_state.merged = None

    def _awaits_compute(self) -> bool:
        by_hand = (
            part for part in self._parts() if isinstance(part, Metric) and not part._identity.was_attached
        )
        return any(part._awaits_compute() for part in by_hand)

    def _describe(self) -> str:
        parts = (
            part._describe() if isinstance(part, Metric) else type(part).__name__ for part in self._parts()
        )
        return f"{super()._describe().removesuffix('()')}[{', '.join(parts)}]"


def common_group(parts: Sequence[IgniteMetric]) -> Any:
    """The group to give a composite of these parts, so that one on `local()` is not counted as built."""
    groups = [part._group for part in parts if isinstance(part, Metric)]
    return groups[0] if groups and all(map(is_local, groups)) else None


def _has_terms(metric: IgniteMetric) -> bool:
    return isinstance(metric, Metric) and metric._has_terms()


def takes_a_feed(metric: IgniteMetric) -> TypeGuard[Metric]:
    """Whether a batch may go straight to a feed, since the metric has no ``update`` of its own."""
    return isinstance(metric, Metric) and type(metric).update is Metric.update
