"""Several metrics as one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from numbers import Number
from typing import Any

import torch
from ignite.engine import Engine
from ignite.metrics import Metric as IgniteMetric

from ...common.arguments import identity
from ...distributed.discovery import is_local
from .composite import Composite, common_group, reads_columns, takes_a_feed
from .feed import Feed, add_to_all
from .inputs import Inputs
from .metric import Metric
from .metrics_lambda import MetricsLambda
from .modes import without_grad
from .overrides import overrides
from .partial_results import or_missing
from .tensors import as_tensor


class MetricGroup(Composite):
    """Several metrics that are updated and computed as one. The result is a dict.

    A group is faster than its members alone. It reads each batch once for all members that have the same
    ``output_transform`` and kind of input, and the ranks communicate once for all of them.

    >>> from instep.metrics import MeanAbsoluteError, MeanSquaredError
    >>> errors = MetricGroup({"mae": MeanAbsoluteError(), "mse": MeanSquaredError()})
    >>> errors.update(([1.0, 2.0], [2.0, 5.0]))
    >>> errors.compute()
    {'mae': 2.0, 'mse': 5.0}

    Each member keeps its own state, ``output_transform`` and ``group``. Classification metrics share their
    work only if their ``is_multilabel``, ``ignore_index`` and ``class_dim`` are equal too.
    `TopKCategoricalAccuracy` and `CalibrationError` always read the batch for themselves.

    A member must not also be attached to the same engine outside the group, since it would count each batch
    twice. The run raises a ValueError if one is.

    Args:
        metrics: The members by name. They may include arithmetic, other groups and ignite's own metrics.
        output_transform: Applied to the engine's output first, before each member's own.
    """

    def __init__(
        self,
        metrics: Mapping[str, IgniteMetric],
        output_transform: Callable[..., Any] = identity,
        skip_unrolling: bool = False,
    ) -> None:
        if not isinstance(metrics, Mapping) or not all(isinstance(m, IgniteMetric) for m in metrics.values()):
            raise TypeError(f"metrics must be a dict of names and metrics, got {metrics!r}")
        self.metrics = dict(metrics)
        self._planned_for: tuple[IgniteMetric, ...] = ()
        self._shared: list[tuple[Callable[..., Any], Feed]] = []
        self._unshared: list[IgniteMetric] = []
        self._wrappers: list[Any] = []
        super().__init__(output_transform, skip_unrolling=skip_unrolling, group=common_group(self._parts()))

    def started(self, engine: Engine) -> None:
        self._plan_if_changed()
        for leaf in (*self._leaves(), *self._wrappers):
            if engine.has_event_handler(leaf.iteration_completed):
                raise ValueError(
                    f"{type(leaf).__name__} would count each batch twice: it is in a MetricGroup, and it "
                    "or a metric built on it is also attached outside that group. Put them all in one group."
                )
        super().started(engine)

    def update(self, output: Any) -> None:
        """Adds a batch to every member, after applying that member's ``output_transform``."""
        self._plan_if_changed()
        self._update_with(output, self._unshared + self._wrappers)

    def _take(self, output: Any) -> None:
        """Wrappers get the whole output, and the other members what they would get without them."""
        self._plan_if_changed()
        if not self._wrappers or overrides(type(self), "update"):
            super()._take(output)
            return
        output = _transformed(self._output_transform, output)
        for wrapper in self._wrappers:
            wrapper._take(output)
        for part in self._parts_of(output):
            self._update_with(part, self._unshared)

    def _update_with(self, output: Any, unshared: Sequence[IgniteMetric]) -> None:
        def update_unshared() -> None:
            for member in unshared:
                without_grad(member.update, _transformed(member._output_transform, output))

        add_to_all(
            [(feed, _transformed(transform, output)) for transform, feed in self._shared], update_unshared
        )

    def __getstate__(self) -> dict[str, Any]:
        # A copy makes feeds for its own members.
        return {**super().__getstate__(), "_planned_for": (), "_shared": [], "_unshared": [], "_wrappers": []}

    def _plan_if_changed(self) -> None:
        """Members with the same transform, equal inputs and the same ranks get one feed."""
        if tuple(self.metrics.values()) == self._planned_for:
            return
        self._planned_for = tuple(self.metrics.values())
        nested = (m._operands() if isinstance(m, MetricsLambda) else [m] for m in self._planned_for)
        readers: dict[Any, list[Any]] = {}
        self._unshared, self._wrappers = [], []
        for member in dict.fromkeys(member for members in nested for member in members):
            if takes_a_feed(member):
                ranks = "local" if is_local(member._group) else member._group
                key = id(member._output_transform), _sharing_key(member.inputs), ranks
                readers.setdefault(key, []).append(member)
            else:
                (self._wrappers if reads_columns(member) else self._unshared).append(member)
        self._shared = []
        for members in readers.values():
            # Equal inputs may differ in whether they take extras, and the strictest decides.
            inputs = min((member.inputs.widened() for member in members), key=lambda each: each.takes_extras)
            self._shared.append((members[0]._output_transform, Feed(inputs, members)))

    def _parts_of(self, output: Any) -> list[Any]:
        parts = super()._parts_of(output)
        if self._skip_unrolling or not _are_lists_of_samples(parts[0]):
            return parts
        if not any(_expects_single_samples(leaf, parts[0]) for leaf in self._leaves()):
            return parts
        y_pred, y = ([as_tensor(sample, "A sample")[None] for sample in side] for side in parts[0])
        return list(zip(y_pred, y, strict=True))

    def _from_mapping(self, output: Mapping[str, Any]) -> Any:
        # As in ignite, members get the pair if the output has one, unless that would cost Loss its arguments.
        is_pair = {"y_pred", "y"} <= output.keys() and not output.get("criterion_kwargs")
        return (output["y_pred"], output["y"]) if is_pair else output

    def _parts(self) -> Sequence[IgniteMetric]:
        return list(self.metrics.values())

    def _combine(self) -> dict[str, Any]:
        return {name: or_missing(metric.compute) for name, metric in self.metrics.items()}

    def _describe(self) -> str:
        return f"{super()._describe()} for {', '.join(map(str, self.metrics))}"


def _sharing_key(inputs: Inputs) -> object:
    """Equality compares only the fields, so inputs with any other attribute share with no other object."""
    attributes = {*vars(inputs), *getattr(inputs, "__slots__", ())}
    has_only_fields = attributes <= {each.name for each in fields(inputs)}
    return inputs.widened() if has_only_fields else id(inputs)


def _are_lists_of_samples(output: Any) -> bool:
    if not (isinstance(output, tuple | list) and len(output) == 2):
        return False
    are_lists = all(isinstance(side, tuple | list) for side in output) and len(output[0]) == len(output[1])
    return are_lists and all(isinstance(each, torch.Tensor | Number) for side in output for each in side)


def _expects_single_samples(metric: IgniteMetric, lists: Any) -> bool:
    """ignite's group would hand them over one by one."""
    if isinstance(metric, Metric):
        return metric._is_in_ignites_style() and not metric._skip_unrolling
    # Its transform may be there to stack the lists.
    return not metric._skip_unrolling and _transformed(metric._output_transform, lists) is lists


def _transformed(transform: Callable[..., Any], output: Any) -> Any:
    return output if transform is identity else without_grad(transform, output)
