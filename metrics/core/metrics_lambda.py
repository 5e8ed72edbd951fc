"""A function of other metrics. Arithmetic on metrics builds these."""

from collections.abc import Callable, Sequence
from itertools import filterfalse
from typing import Any

import torch
from ignite.engine import Engine
from ignite.metrics import Metric as IgniteMetric
from ignite.metrics import MetricsLambda as IgniteLambda
from ignite.metrics import MetricUsage
from ignite.metrics.metric import EpochWise

from ...common.arguments import check_callable
from . import results
from .composite import Composite, common_group, takes_a_feed
from .feed import add_to_all
from .ignite_base import EngineMetric
from .metric import Metric


class MetricsLambda(Composite):
    """A metric whose result is a function of the results of other metrics.

    Arithmetic on metrics builds one of these, so ``1 - Accuracy()`` is short for this:

    >>> from instep.metrics import Accuracy
    >>> error_rate = MetricsLambda(lambda accuracy: 1 - accuracy, Accuracy())
    >>> error_rate.update(([1, 0, 1, 1], [1, 1, 1, 1]))
    >>> error_rate.compute()
    0.25

    The operands are shared and not copied. Each is updated once for a batch, however often it is used, and
    the ranks communicate once for all of them.

    Args:
        f: The function. It is called as ``f(*args, **kwargs)``, with each metric among the arguments
            replaced by its result. Results that are tensors are moved to the CPU first.
        *args: Metrics and constants.
        **kwargs: Metrics and constants, by name.
    """

    # Ranks merge the operands' states, to which the constants in the arithmetic make no difference.
    ignored_arguments = ("args",)

    def __init__(
        self,
        f: Callable[..., Any],
        *args: Any,
        skip_unrolling: bool = False,
        metrics_result_mode: str = "both",
        **kwargs: Any,
    ) -> None:
        check_callable("f", f)
        self.function, self.args, self.kwargs = f, list(args), kwargs
        self._is_built = False
        group = common_group(self._parts())
        super().__init__(skip_unrolling=skip_unrolling, metrics_result_mode=metrics_result_mode, group=group)
        self._is_built = True

    def reset(self) -> None:
        # ignite's constructor resets, but `100 * accuracy` must not wipe what accuracy has seen.
        if self._is_built:
            super().reset()

    def update(self, output: Any) -> None:
        """Adds a batch to each operand, once."""
        operands = self._operands()

        def update_others() -> None:
            for operand in filterfalse(takes_a_feed, operands):
                operand.update(output)

        add_to_all([(each._own_feed(), output) for each in operands if takes_a_feed(each)], update_others)

    def iteration_completed(self, engine: Engine) -> None:
        for operand in self._operands():
            operand.iteration_completed(engine)

    def attach(self, engine: Engine, name: str, usage: str | MetricUsage = EpochWise()) -> None:  # noqa: B008
        """Writes the result to ``engine.state.metrics[name]``. The operands need not be attached."""
        usage = self._check_usage(usage)
        self._stop_matching_by_line()
        for operand in self._operands():
            for event, handler in _updating_handlers(operand, usage):
                if not engine.has_event_handler(handler, event):
                    engine.add_event_handler(event, handler)
        engine.add_event_handler(usage.COMPLETED, self.completed, name)

    def is_attached(self, engine: Engine, usage: str | MetricUsage = EpochWise()) -> bool:  # noqa: B008
        """Returns whether that engine computes this metric and updates all its operands."""
        handlers = [
            pair for each in self._operands() for pair in _updating_handlers(each, self._check_usage(usage))
        ]
        return super().is_attached(engine, usage) and all(engine.has_event_handler(h, e) for e, h in handlers)

    def _parts(self) -> Sequence[IgniteMetric]:
        return _metrics_among(self)

    def _operands(self) -> list[IgniteMetric]:
        return list(dict.fromkeys(_operands_of(self)))

    def _combine(self) -> Any:
        values = {part: _on_host(part.compute()) for part in dict.fromkeys(self._parts())}

        def value_of(argument: Any) -> Any:
            return values[argument] if isinstance(argument, IgniteMetric) else argument

        result = self.function(*map(value_of, self.args), **{k: value_of(v) for k, v in self.kwargs.items()})
        # A table of counts hides that it met a NaN, but a float made from it must not.
        hides_nan = any(
            isinstance(leaf, Metric) and leaf._leaves_out_nan and leaf._rank_state.saw_nan
            for leaf in self._leaves()
        )
        return results.spoil(result) if hides_nan else result


EngineMetric._function_of_metrics = MetricsLambda


def _metrics_among(metric: Any) -> list[IgniteMetric]:
    return [each for each in (*metric.args, *metric.kwargs.values()) if isinstance(each, IgniteMetric)]


def _operands_of(metric: IgniteMetric) -> list[IgniteMetric]:
    """The metrics that take the updates: whatever is below this one and is not a function itself."""
    if isinstance(metric, MetricsLambda | IgniteLambda):
        return [operand for part in _metrics_among(metric) for operand in _operands_of(part)]
    return [metric]


def _updating_handlers(metric: IgniteMetric, usage: MetricUsage) -> list[tuple[Any, Any]]:
    return [(usage.STARTED, metric.started), (usage.ITERATION_COMPLETED, metric.iteration_completed)]


def _on_host(value: Any) -> Any:
    return value.cpu() if isinstance(value, torch.Tensor) else value
