"""Each sample's own result."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from ignite.exceptions import NotComputableError

from ...distributed.discovery import local
from ..core.errors import NoRowsError
from ..core.metric import Metric
from ..core.partial_results import MISSING, computing_parts, in_one_form, or_missing, warn_of_result
from ..core.results import UNTIL_RESET
from .by_slice import split
from .collecting.by_copies import CopyCollector
from .collecting.by_rows import RowCollector
from .collecting.choice import declares_rows, routes_in
from .collecting.collector import Collector
from .collecting.columns import Role, Use
from .collecting.routes import Route
from .collecting.sharded import dtensors_in, reaches_a_metric
from .wrapper import Evaluator, collect


def results_by_sample(metric: Metric, output: Any) -> Any:
    routes = [(Use(Role.SAMPLE, "per_sample"), *route) for route in routes_in(metric, "per_sample").values()]
    for route in routes:
        if {"BySlice", "per_sample"} & {*route[-1]._unfit_for} or any(map(_has_keys, route[1:])):
            raise TypeError(f"One sample has no result in this {type(metric).__name__}")
    if dtensors_in(output) and reaches_a_metric(output, routes):
        raise TypeError("per_sample does not communicate, so it takes no DTensor. Give it their to_local().")
    try:
        count, collectors = _collected(routes, output, trusts_rows=True)
    except NoRowsError:
        if not any(route[-1]._may_lack_rows for route in routes):
            raise
        count, collectors = _collected(routes, output, trusts_rows=False)

    try:
        evaluate, by_sample = Evaluator(metric), split([collector.view() for collector in collectors])
    except ValueError as error:
        raise ValueError(str(error).removesuffix(UNTIL_RESET)) from None
    with computing_parts() as noted:
        results = [or_missing(evaluate, by_sample[i]) if i in by_sample else MISSING for i in range(count)]
    # One sample may well be ignored, or lack a class. Any other error may be a fault in the formula.
    if errors := [note for note in noted if not isinstance(note, str | NotComputableError)]:
        warn_of_result(f"{type(metric).__name__}.per_sample gives NaN for {errors[0]!r}", stacklevel=3)
    return _stacked(in_one_form(results), metric)


Metric._results_by_sample = results_by_sample


def _has_keys(step: Any) -> bool:
    return isinstance(step, Use) and step.role is not Role.WEIGHT


def _collected(routes: Sequence[Route], output: Any, trusts_rows: bool) -> tuple[int, list[Collector]]:
    def collector(route: Route) -> Collector:
        has_weights = any(isinstance(step, Use) for step in route[1:])
        has_rows = declares_rows(route[-1]) and (trusts_rows or has_weights)
        return (RowCollector if has_rows else CopyCollector)(route, local())

    collectors = list(map(collector, routes))
    return collect(collectors, output), collectors


def _stacked(results: Sequence[Any], metric: Metric) -> Any:
    if results and isinstance(results[0], Mapping):
        return {key: _stacked([result[key] for result in results], metric) for key in results[0]}
    try:
        rows = np.array(
            [each.cpu().numpy() if torch.is_tensor(each) else each for each in results], np.float64
        )
    except (TypeError, ValueError):
        raise TypeError(
            f"per_sample needs results that are numbers of one shape, unlike {type(metric).__name__}'s"
        ) from None
    return torch.from_numpy(rows).to(metric._device)
