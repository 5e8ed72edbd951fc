"""All rows, and the check that no exported metric lacks one."""

import inspect
import warnings

from families import (
    bridge,
    classification,
    clustering,
    composites,
    curves,
    detection,
    fairness,
    general,
    generative,
    ranking,
    regression,
    segmentation,
    text,
    vectors,
)
from ignite.metrics import MetricUsage
from row import LARGE, SMALL

import instep.metrics

FAMILIES = classification, curves, regression, vectors, text, ranking, segmentation, detection
FAMILIES += generative, clustering, fairness, general, composites, bridge


def all_rows(device):
    with warnings.catch_warnings():
        # torchmetrics tells of each metric that keeps its samples.
        warnings.simplefilter("ignore", UserWarning)
        return [row for family in FAMILIES for row in family.rows(device)]


def row_named(title):
    return next(row for family in FAMILIES for row in family.rows("cpu") if str(row) == title)


def exported_metrics():
    members = [getattr(instep.metrics, name) for name in instep.metrics.__all__]
    packages = {instep.metrics, *filter(inspect.ismodule, members)} - {instep.metrics.statistics}
    return {
        name
        for package in packages
        for name in package.__all__
        if callable(value := getattr(package, name))
        and not (inspect.isclass(value) and issubclass(value, MetricUsage))
    } - {"Metric", "Interval", "coco_tensor_list_to_dict_list"}


def missing_from(rows):
    wanted = {(name, size) for name in exported_metrics() for size in (SMALL, LARGE)}
    return [f"{name} ({size})" for name, size in sorted(wanted - {(row.metric, row.size) for row in rows})]
