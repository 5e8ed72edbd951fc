"""One way to drive the metrics of each library by hand, as its own documentation advises."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter

import ignite.metrics
import ignite.metrics.regression
import torch
from torcheval.metrics.toolkit import sync_and_compute

import instep.metrics

NO_CHECKS = {"validate_args": False}


def _same(value):
    return value


@dataclass(frozen=True)
class Use:
    """How one library does the work of a row. Only `update` and `compute` are timed."""

    library: str
    update: Callable
    compute: Callable
    reset: Callable
    arguments: Callable = _same
    """Puts a batch in the form that `update` takes."""
    result: Callable = _same
    """Puts the result in the form that is compared."""
    unlike: str = ""
    """Why the result cannot be compared with instep's."""


def _library_of(metric):
    return type(metric).__module__.partition(".")[0]


def like_ignite(metric, **options):
    """A metric of instep or ignite."""
    library = _library_of(metric)
    update = _for_all([leaf.update for leaf in _leaves(metric)]) if library == "ignite" else metric.update
    return Use(library, update, metric.compute, metric.reset, lambda batch: (batch,), **options)


def _leaves(metric):
    """By hand, ignite would update an operand each time that a formula names it. Attached, it does not."""
    if isinstance(metric, ignite.metrics.MetricGroup):
        parts = metric.metrics.values()
    elif isinstance(metric, ignite.metrics.MetricsLambda):
        parts = [*metric.args, *metric.kwargs.values()]
    else:
        return [metric] if isinstance(metric, ignite.metrics.Metric) else []
    return list({id(leaf): leaf for part in parts for leaf in _leaves(part)}.values())


def both(build, **options):
    """`build` gets instep.metrics, and then ignite.metrics."""
    return [like_ignite(build(package), **options) for package in (instep.metrics, ignite.metrics)]


def namesakes(name, device, **arguments):
    return both(lambda package: attrgetter(name)(package)(device=device, **arguments))


def peer(metric, device, convert=None, **options):
    """A metric of torchmetrics or torcheval. `convert` is work that it leaves to its caller, and is timed."""
    library, metric = _library_of(metric), metric.to(device)
    update = metric.update if convert is None else lambda *batch: metric.update(*convert(*batch))
    must_sync = library == "torcheval" and torch.distributed.is_initialized()
    compute = (lambda: sync_and_compute(metric)) if must_sync else metric.compute
    return Use(library, update, compute, metric.reset, **options)


def one_by_one(uses):
    """Several metrics of one library, by name."""
    return replace(
        next(iter(uses.values())),
        update=_for_all([use.update for use in uses.values()]),
        compute=lambda: {name: use.compute() for name, use in uses.items()},
        reset=_for_all([use.reset for use in uses.values()]),
    )


def computing_each_step(use):
    update, compute = use.update, use.compute

    def step(output):
        update(output)
        compute()

    return replace(use, update=step)


def _for_all(functions):
    def call(*arguments):
        for function in functions:
            function(*arguments)

    return call if len(functions) > 1 else functions[0]
