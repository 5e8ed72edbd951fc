from ignite.metrics.metric import (
    BatchFiltered,
    BatchWise,
    EpochWise,
    MetricUsage,
    RunningBatchWise,
    RunningEpochWise,
    SingleEpochRunningBatchWise,
)

from .accumulation import Average, GeometricAverage, VariableAccumulation
from .epoch_metric import EpochMetric
from .frequency import Frequency
from .running_average import RunningAverage

__all__ = [
    "Average",
    "BatchFiltered",
    "BatchWise",
    "EpochMetric",
    "EpochWise",
    "Frequency",
    "GeometricAverage",
    "MetricUsage",
    "RunningAverage",
    "RunningBatchWise",
    "RunningEpochWise",
    "SingleEpochRunningBatchWise",
    "VariableAccumulation",
]
