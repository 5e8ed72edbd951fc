"""The base of metrics that are made of other metrics. All the parts are merged in one exchange."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeGuard

from ignite.metrics import Metric as IgniteMetric

from ...distributed.discovery import is_local
from . import saving as saved
from .metric import Metric


class Composite(Metric):
    """Has no statistics of its own. Its parts may be ignite's metrics too, which synchronise themselves."""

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
            return self._save_leaves(lambda leaf: leaf.state_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for leaf, state in self._saved_leaves(state_dict):
            leaf.load_state_dict(state)

    def _state_dict_per_rank(self) -> "OrderedDict[str, Any]":
        return self._save_leaves(lambda leaf: leaf._state_dict_per_rank())

    def _load_state_dict_per_rank(self, state_dict: Mapping[str, Any]) -> None:
        for leaf, state in self._saved_leaves(state_dict):
            leaf._load_state_dict_per_rank(state)

    def _save_leaves(self, state_of: Callable[[Any], Any]) -> "OrderedDict[str, Any]":
        return saved.save(
            type(self).__name__, self._configuration, [state_of(leaf) for leaf in self._leaves()]
        )

    def _saved_leaves(self, state_dict: Mapping[str, Any]) -> list[tuple[Any, Any]]:
        leaves, states = self._leaves(), saved.load(type(self).__name__, self._configuration, state_dict)
        if len(states) != len(leaves):
            raise ValueError(
                f"The saved {type(self).__name__} had {len(states)} metrics, but this has {len(leaves)}"
            )
        return list(zip(leaves, states, strict=True))

    @contextmanager
    def _merged_together(self, verb: str) -> Iterator[None]:
        """Hands each leaf its merged state, so that its own ``compute`` needs no exchange."""
        waiting = [leaf for leaf in self._leaves() if _has_statistics(leaf) and leaf._merged is None]
        by_group: dict[Any, list[Metric]] = {}
        for leaf in waiting:
            by_group.setdefault("local" if is_local(leaf._group) else leaf._group, []).append(leaf)
        try:
            for leaves in by_group.values():
                for leaf, merged in zip(leaves, self._merge(leaves, verb), strict=True):
                    leaf._merged = merged
            yield
        finally:
            for leaf in waiting:
                leaf._merged = None

    def _describe(self) -> str:
        parts = (
            part._describe() if isinstance(part, Metric) else type(part).__name__ for part in self._parts()
        )
        return f"{super()._describe().removesuffix('()')}[{', '.join(parts)}]"


def common_group(parts: Sequence[IgniteMetric]) -> Any:
    """The group to give a composite of these parts, so that one on `local()` is not counted as built."""
    groups = [part._group for part in parts if isinstance(part, Metric)]
    return groups[0] if groups and all(map(is_local, groups)) else None


def _has_statistics(metric: IgniteMetric) -> bool:
    return isinstance(metric, Metric) and type(metric).terms is not Metric.terms


def takes_a_feed(metric: IgniteMetric) -> TypeGuard[Metric]:
    """Whether a batch may go straight to a feed, since the metric has no ``update`` of its own."""
    return isinstance(metric, Metric) and type(metric).update is Metric.update
