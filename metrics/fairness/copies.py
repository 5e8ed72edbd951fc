"""Keeps subgroups apart for any metric, also one in ignite's style or on ignite's base."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from ignite.exceptions import NotComputableError
from ignite.metrics import Metric as IgniteMetric

from ...common.nested import leaves, map_tensors
from ...common.results import Key
from ...distributed.discovery import GroupLike, channel_of
from ..core.composite import Composite, common_group, leaves_of
from ..core.identity import gather_under_tag
from ..core.metric import Metric
from ..core.own_samples import NOTHING, own_samples
from ..core.tensors import as_batch
from .subgroups import Subgroups

_CURE = "Use the metric of instep.metrics, or let your class derive from instep's Metric."


class SubgroupCopies(Composite):
    """A copy of the metric for each subgroup, on every rank.

    Its result is a dict by key. That has None for one undeclared key, if this rank has seen any.
    """

    _shares_out_samples = True

    def __init__(self, metric: IgniteMetric, subgroups: Subgroups, group: GroupLike) -> None:
        originals = leaves_of(metric)
        if group is not None and not all(isinstance(leaf, Metric) for leaf in originals):
            raise TypeError(f"A metric on ignite's base merges over all ranks, whatever group= is. {_CURE}")
        groups = [leaf._group for leaf in originals if isinstance(leaf, Metric)]
        self._subgroups = subgroups
        # A process group cannot be copied.
        self.metrics = {key: copy.deepcopy(metric, {id(g): g for g in groups}) for key in subgroups.names}
        for leaf in self._our_leaves():
            leaf._stop_matching_by_line()
            if group is not None:
                vars(leaf).update(_group=group)
        super().__init__(group=common_group(self._parts()) if group is None else group)

    def reset(self) -> None:
        super().reset()
        self._undeclared: list[Key] = []

    def update(self, output: Any) -> None:
        triple = own_samples(self._subgroups.triple_in(output), self._group, lambda tensor: tensor.ndim > 0)
        if triple is NOTHING:
            return
        pair = as_batch(triple[0], "y_pred").detach(), as_batch(triple[1], "y").detach()
        y_pred, y, keys = self._subgroups.with_keys((*pair, triple[2]))
        keys = keys.numpy(force=True) if isinstance(keys, torch.Tensor) else np.array(keys, object)
        is_left = np.ones(len(keys), bool)
        for key, metric in self.metrics.items():
            if len(rows := np.flatnonzero(keys == key)):
                metric.update((y_pred[rows], y[rows]))
                is_left[rows] = False
        self._undeclared = self._undeclared or keys[is_left][:1].tolist()

    def compute(self) -> dict[Key, Any]:
        results = super().compute()
        counts = [vars(self.metrics[key]).get("num_samples") for key in results]
        are_known = all(isinstance(leaf, Metric) and leaf._has_terms() for leaf in self._leaves())
        self.num_samples = sum(filter(None, counts)) if are_known else None
        return results | dict.fromkeys(self._undeclared)

    def load_ignites_copies(self, states: Mapping[str, Any]) -> None:
        """ignite's fairness metrics save each copy's own state, under the subgroup's name as text."""
        for key, name in self._subgroups.names.items():
            if str(name) in states:
                self.metrics[key].load_state_dict(states[str(name)])

    def _parts(self) -> Sequence[IgniteMetric]:
        # Ranks may have declared the subgroups in different orders.
        return [self.metrics[key] for key in sorted(self.metrics)]

    def _combine(self) -> dict[Key, Any]:
        needs_watching = channel_of(self._group).size > 1 and len(self._our_leaves()) < len(self._leaves())
        if needs_watching:
            self._check_ignite_can_merge()
        results = {}
        for key in sorted(self.metrics):
            with suppress(NotComputableError):
                results[key] = self.metrics[key].compute()
        if needs_watching and len(set(self._gather(repr(map_tensors(torch.Tensor.tolist, results))))) > 1:
            warnings.warn(
                f"{self._kind} gives each rank a result of its own: ignite has not merged it over these "
                f"ranks. {_CURE}",
                RuntimeWarning,
                stacklevel=1,
            )
        return results

    def _check_ignite_can_merge(self) -> None:
        """Its metrics hang or abort where a rank without samples has a state of another form."""
        forms = {key: [*map(_form_of, leaves_of(metric))] for key, metric in self.metrics.items()}
        by_rank = self._gather([repr(forms[key]) for key in sorted(forms)])
        for key, of_ranks in zip(sorted(forms), zip(*by_rank, strict=True), strict=True):
            if len(set(of_ranks)) > 1:
                raise ValueError(
                    f"ignite's {self._kind} cannot merge the subgroup {self._subgroups.names[key]!r}, of "
                    f"which some ranks have no samples. {_CURE}"
                )

    @property
    def _kind(self) -> str:
        return type(self._parts()[0]).__name__

    def _gather(self, value: Any) -> list[Any]:
        tag = f"compute of {self._kind} for the subgroups {sorted(self.metrics)}"
        return gather_under_tag(channel_of(self._group), tag, value)


def _form_of(metric: IgniteMetric) -> list[str]:
    """For one of ignite's own: its state's flags and numbers of dimensions, and which lists are filled."""
    if not type(metric).compute.__module__.startswith("ignite."):
        return []
    forms = set()
    for keys, value in leaves(metric._state_dict_per_rank()):
        place = [key for key in keys if isinstance(key, str)]
        forms.add(f"{place} {value if isinstance(value, bool) else getattr(value, 'ndim', 0)}")
    return sorted(forms)
