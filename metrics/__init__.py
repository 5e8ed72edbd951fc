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

from . import _exports_classification, _exports_general, _exports_regression

for _family in (_exports_classification, _exports_general, _exports_regression):
    globals().update({name: getattr(_family, name) for name in _family.__all__})
    __all__ += _family.__all__
