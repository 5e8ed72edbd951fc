"""Regression metrics, under the names of ignite.metrics.regression."""

from .absolute import GeometricMeanAbsoluteError, ManhattanDistance, MaximumAbsoluteError, MeanError
from .baseline import GeometricMeanRelativeAbsoluteError, MedianRelativeAbsoluteError
from .medians import MedianAbsoluteError, MedianAbsolutePercentageError
from .moments import PearsonCorrelation, R2Score
from .ranks import KendallRankCorrelation, SpearmanRankCorrelation
from .relative import (
    CanberraMetric,
    FractionalAbsoluteError,
    FractionalBias,
    MeanAbsoluteRelativeError,
    MeanNormalizedBias,
    WaveHedgesDistance,
)

__all__ = [
    "CanberraMetric",
    "FractionalAbsoluteError",
    "FractionalBias",
    "GeometricMeanAbsoluteError",
    "GeometricMeanRelativeAbsoluteError",
    "KendallRankCorrelation",
    "ManhattanDistance",
    "MaximumAbsoluteError",
    "MeanAbsoluteRelativeError",
    "MeanError",
    "MeanNormalizedBias",
    "MedianAbsoluteError",
    "MedianAbsolutePercentageError",
    "MedianRelativeAbsoluteError",
    "PearsonCorrelation",
    "R2Score",
    "SpearmanRankCorrelation",
    "WaveHedgesDistance",
]
