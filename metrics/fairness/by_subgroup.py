"""A metric for each subgroup."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from ignite.metrics import Metric as IgniteMetric

from ...common.arguments import identity
from ...common.nested import Keys
from ...common.results import Key
from ...distributed.discovery import GroupLike
from ..analysis.by_slice import in_words
from ..core import saving
from ..core.composite import Composite, common_group, leaves_of
from ..core.inputs import shapes_of
from ..core.metric import Device, Metric
from ..core.overrides import overrides
from ..core.partial_results import warn_of_result
from ..core.saved_attributes import metrics_in
from .copies import SubgroupCopies
from .slices import SubgroupSlices
from .subgroups import LABELS, UNDECLARED_FLOAT, Subgroups

_VERSION = 1
_IGNITES_COPIES = "_metrics"


class OfSubgroups(Composite):
    """What `SubgroupMetric` and `SubgroupDifference` have in common.

    Its one part keeps the subgroups apart: by slices if the metric has terms, and otherwise by copies.
    """

    required_output_keys = ("y_pred", "y", LABELS)
    _reads_columns = True  # pyright: ignore[reportAssignmentType, reportIncompatibleMethodOverride]
    _is_saved_whole = True

    def __init__(
        self,
        base_metric: IgniteMetric,
        groups: Iterable[Any],
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        *,
        group: GroupLike = None,
    ) -> None:
        if not isinstance(base_metric, IgniteMetric):
            raise TypeError(f"base_metric must be a metric, got {base_metric!r:.80}")
        self._base_metric, self._subgroups = base_metric, Subgroups(groups, self.required_output_keys or ())
        self._undeclared: list[Key] = []
        # Ranks must agree on them, also if they came as a tensor or a set.
        self._metric_identity.collections.pop("groups", None)
        self._metric_identity.arguments["groups"] = repr(sorted(self._subgroups.names))
        self._part = self._usual_part = _part_for(base_metric, self._subgroups, group)
        group = common_group([self._part]) if group is None else group
        super().__init__(output_transform, device, group=group)

    def reset(self) -> None:
        self._part = self._usual_part
        super().reset()

    def update(self, output: Any) -> None:
        """Takes ``(y_pred, y, group_labels)``, or a dict with those keys."""
        labels = output[2] if isinstance(output, tuple | list) and len(output) > 2 else None
        if isinstance(labels, torch.Tensor) and labels.shape[1:].numel() > 1:
            output = _by_position(*output[:3])
        self._part.update(output)

    def compute(self) -> Any:
        result = super().compute()
        self.num_samples = self._part.num_samples
        return result

    def state_dict(self) -> "OrderedDict[str, Any]":
        state_dict = super().state_dict()
        state_dict["subgroups"] = {"version": _VERSION, "are_copies": isinstance(self._part, SubgroupCopies)}
        return state_dict

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if saving.is_ignites(state_dict) and _IGNITES_COPIES in state_dict:
            copies = self._copies()
            copies.load_ignites_copies(state_dict[_IGNITES_COPIES])
            self._part = copies
        else:
            super().load_state_dict(state_dict)

    def _load_content(self, state_dict: Mapping[str, Any]) -> None:
        if (version := state_dict["subgroups"]["version"]) != _VERSION:
            raise ValueError(f"This state has version {version}. Upgrade instep to load it.")
        before = self._part
        self._part = self._copies() if state_dict["subgroups"]["are_copies"] else self._usual_part
        try:
            super()._load_content(state_dict)
        except Exception:
            self._part = before
            raise

    def _copies(self) -> SubgroupCopies:
        """Slices cannot take in the states of copies, which then serve until the next reset."""
        if isinstance(self._part, SubgroupCopies):
            return self._part
        return SubgroupCopies(self._base_metric, self._subgroups, self._group)

    def _compute_groups(self) -> dict[Any, Any]:
        """The result of each subgroup that has one, in the declared order."""
        with self._merged_together(self._our_leaves(), "compute"):
            by_key = self._part.compute()
        names, self.num_samples = self._subgroups.names, self._part.num_samples
        self._undeclared = [key for key in by_key if key not in names]
        return {name: by_key[key] for key, name in names.items() if by_key.get(key) is not None}

    def _what_is_missing(self, results: Mapping[Any, Any]) -> str:
        missing = [name for name in self._subgroups.names.values() if name not in results]
        text = f"{type(self).__name__} has no result for {in_words('subgroup', missing)}"
        others = (
            "some floats" if UNDECLARED_FLOAT in self._undeclared else in_words("value", self._undeclared)
        )
        return f"{text}, while {LABELS} had {others}, which groups lacks" if self._undeclared else text

    def _parts(self) -> Sequence[IgniteMetric]:
        return [self._part]

    def _parts_by_place(self) -> list[tuple[Keys, Any]]:
        return metrics_in({"metrics": self._parts()})

    def _parts_of(self, output: Any) -> list[Any]:
        return [self._from_mapping(output) if isinstance(output, Mapping) else output]


class SubgroupMetric(OfSubgroups):
    """A metric's result for each subgroup of the samples, as a dict in the order of ``groups``.

    It takes ``(y_pred, y, group_labels)``, or a dict with those keys. If you do not know the subgroups
    beforehand, use `BySlice`, which needs no list of them.

    >>> from instep.metrics import Accuracy
    >>> metric = SubgroupMetric(Accuracy(), groups=["a", "b"])
    >>> metric.update(([1, 0, 1, 1], [1, 1, 1, 0], ["b", "b", "a", "unknown"]))
    >>> metric.compute(), metric.num_samples
    ({'a': 1.0, 'b': 0.5}, 3)

    A subgroup that has no samples on any rank is not in the result. Samples of subgroups that are not in
    ``groups`` are left out, whatever they hold, and ``num_samples`` does not count them. If both happen, as
    after a typo, ``compute`` warns.

    Args:
        base_metric: The metric to compute. It gets ``(y_pred, y)`` as if it were updated by hand, so its
            ``output_transform`` is not applied. The object itself gets no samples, and later changes to it
            are not seen.
        groups: The subgroups, as numbers or strings, the same on all ranks. The labels may have up to 10,000
            different values.
        device: Has no effect, since ``base_metric`` places its results.
        group: The ranks to merge over, by default those of ``base_metric``.

    Note:
        A ``base_metric`` that has its own ``update``, or that `BySlice` refuses, is copied for each subgroup.
        Then ``update`` waits for the device, each copy that has no ``terms`` communicates separately, and
        `Weighted`, `BySlice` and `Bootstrap` refuse this metric. A metric on ignite's own base class merges
        over ranks in ignite's way, and a warning says if ranks get different results.
    """

    def _combine(self) -> dict[Any, Any]:
        results = self._compute_groups()
        if self._undeclared and len(results) < len(self._subgroups.names):
            warn_of_result(f"{self._what_is_missing(results)}. List in groups the subgroups of the data.")
        return results


def _part_for(metric: IgniteMetric, subgroups: Subgroups, group: GroupLike) -> Composite:
    # An update of the user's may keep samples in attributes, of which a slice would get another's.
    if isinstance(metric, Metric) and not any(overrides(type(leaf), "update") for leaf in leaves_of(metric)):
        # It raises for what BySlice cannot take.
        with suppress(TypeError):
            return SubgroupSlices(metric, subgroups, group)
    return SubgroupCopies(metric, subgroups, group)


def _by_position(y_pred: Any, y: Any, labels: torch.Tensor) -> tuple[Any, ...]:
    """Where each token or pixel has a label of its own, it is a sample."""
    if not all(getattr(side, "shape", ())[: labels.ndim] == labels.shape for side in (y_pred, y)):
        raise ValueError(
            f"{LABELS} must have the shape (N,), or one that y_pred and y begin with, got {shapes_of(labels)}"
        )
    return tuple(each.reshape(-1, *each.shape[labels.ndim :]) for each in (y_pred, y, labels))
