"""Metrics that give the same bits on every rank, at any world size and batch size, on any backend."""

from . import regression, statistics
from .classification.accuracy import Accuracy
from .loss import Loss
from .metric import Metric
from .metric_group import MetricGroup
from .metrics_lambda import MetricsLambda
from .regression import FractionalBias
from .regression.elementwise import MeanAbsoluteError, MeanSquaredError

__all__ = [
    "Accuracy",
    "FractionalBias",
    "Loss",
    "MeanAbsoluteError",
    "MeanSquaredError",
    "Metric",
    "MetricGroup",
    "MetricsLambda",
    "regression",
    "statistics",
]
