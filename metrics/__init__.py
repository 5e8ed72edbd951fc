"""Metrics that give the same bits on every rank, at any world size and batch size, on any backend."""

from ignite.metrics.metric import (
    BatchFiltered,
    BatchWise,
    EpochWise,
    MetricUsage,
    RunningBatchWise,
    RunningEpochWise,
    SingleEpochRunningBatchWise,
)

from . import nlp, rec_sys, regression, statistics
from .accumulation import Average, GeometricAverage, VariableAccumulation
from .classification.accuracy import Accuracy, TopKCategoricalAccuracy
from .classification.agreement import CohenKappa, MatthewsCorrCoef
from .classification.confusion import ConfusionMatrix, MultiLabelConfusionMatrix
from .classification.curves import ROC_AUC, AveragePrecision, PrecisionRecallCurve, RocCurve
from .classification.fbeta import ClassificationReport, Fbeta
from .classification.from_confusion import (
    DiceCoefficient,
    IoU,
    JaccardIndex,
    cmAccuracy,
    cmPrecision,
    cmRecall,
    mIoU,
)
from .classification.precision_recall import Precision, Recall
from .distances import CosineSimilarity, MeanPairwiseDistance
from .distributions import Entropy, JSDivergence, KLDivergence, MutualInformation
from .epoch_metric import EpochMetric
from .frequency import Frequency
from .ignite_paths import add_module_paths
from .images import PSNR, SSIM
from .loss import Loss
from .metric import Metric
from .metric_group import MetricGroup
from .metrics_lambda import MetricsLambda
from .nlp import Bleu, CharacterErrorRate, Perplexity, Rouge, RougeL, RougeN
from .rec_sys import NDCG, HitRate
from .regression import FractionalBias
from .regression.elementwise import MeanAbsoluteError, MeanSquaredError, RootMeanSquaredError
from .running_average import RunningAverage

__all__ = [
    "NDCG",
    "PSNR",
    "ROC_AUC",
    "SSIM",
    "Accuracy",
    "Average",
    "AveragePrecision",
    "BatchFiltered",
    "BatchWise",
    "Bleu",
    "CharacterErrorRate",
    "ClassificationReport",
    "CohenKappa",
    "ConfusionMatrix",
    "CosineSimilarity",
    "DiceCoefficient",
    "Entropy",
    "EpochMetric",
    "EpochWise",
    "Fbeta",
    "FractionalBias",
    "Frequency",
    "GeometricAverage",
    "HitRate",
    "IoU",
    "JSDivergence",
    "JaccardIndex",
    "KLDivergence",
    "Loss",
    "MatthewsCorrCoef",
    "MeanAbsoluteError",
    "MeanPairwiseDistance",
    "MeanSquaredError",
    "Metric",
    "MetricGroup",
    "MetricUsage",
    "MetricsLambda",
    "MultiLabelConfusionMatrix",
    "MutualInformation",
    "Perplexity",
    "Precision",
    "PrecisionRecallCurve",
    "Recall",
    "RocCurve",
    "RootMeanSquaredError",
    "Rouge",
    "RougeL",
    "RougeN",
    "RunningAverage",
    "RunningBatchWise",
    "RunningEpochWise",
    "SingleEpochRunningBatchWise",
    "TopKCategoricalAccuracy",
    "VariableAccumulation",
    "cmAccuracy",
    "cmPrecision",
    "cmRecall",
    "mIoU",
    "nlp",
    "rec_sys",
    "regression",
    "statistics",
]

add_module_paths(__name__)
