from ignite.metrics.metric import (
    BatchFiltered,
    BatchWise,
    EpochWise,
    MetricUsage,
    RunningBatchWise,
    RunningEpochWise,
    SingleEpochRunningBatchWise,
)

from . import nlp
from .accumulation import Average, GeometricAverage, VariableAccumulation
from .epoch_metric import EpochMetric
from .frequency import Frequency
from .nlp import Bleu, CharacterErrorRate, Perplexity, Rouge, RougeL, RougeN
from .running_average import RunningAverage

__all__ = [
    "Average",
    "BatchFiltered",
    "BatchWise",
    "Bleu",
    "CharacterErrorRate",
    "EpochMetric",
    "EpochWise",
    "Frequency",
    "GeometricAverage",
    "MetricUsage",
    "Perplexity",
    "Rouge",
    "RougeL",
    "RougeN",
    "RunningAverage",
    "RunningBatchWise",
    "RunningEpochWise",
    "SingleEpochRunningBatchWise",
    "VariableAccumulation",
    "nlp",
]
