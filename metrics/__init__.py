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

from ..common.results import Interval
from . import clustering, fairness, nlp, rec_sys, regression, segmentation, statistics
from . import exact as exact
from . import inputs as inputs
from .analysis import per_sample as _per_sample  # noqa: F401
from .analysis.bootstrap import Bootstrap
from .analysis.by_slice import BySlice
from .analysis.weighted import Weighted
from .bridge import from_torchmetrics
from .classification.accuracy import Accuracy, TopKCategoricalAccuracy
from .classification.agreement import CohenKappa, MatthewsCorrCoef
from .classification.calibration import CalibrationError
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
from .core.ignite_paths import offer_at_ignites_paths
from .core.ignite_style import reinit__is_reduced as reinit__is_reduced
from .core.ignite_style import sync_all_reduce as sync_all_reduce
from .core.metric import Metric
from .core.metric_group import MetricGroup
from .core.metrics_lambda import MetricsLambda
from .detection import (
    CommonObjectDetectionMetrics,
    MeanAveragePrecision,
    ObjectDetectionAvgPrecisionRecall,
    coco_tensor_list_to_dict_list,
)
from .distances.distributions import Entropy, JSDivergence, KLDivergence, MutualInformation
from .distances.embeddings import HSIC, MaximumMeanDiscrepancy
from .distances.vectors import CosineSimilarity, MeanPairwiseDistance
from .gan import FID, InceptionScore
from .general.accumulation import Average, GeometricAverage, VariableAccumulation
from .general.epoch_metric import EpochMetric
from .general.epoch_metric import EpochMetricWarning as EpochMetricWarning
from .general.frequency import Frequency
from .general.loss import Loss
from .general.running_average import RunningAverage
from .nlp import Bleu, CharacterErrorRate, Perplexity, Rouge, RougeL, RougeN, WordErrorRate
from .rec_sys import NDCG, HitRate
from .regression import FractionalBias
from .regression.base import _BaseRegression as _BaseRegression
from .regression.elementwise import MeanAbsoluteError, MeanSquaredError, RootMeanSquaredError
from .vision.psnr import PSNR
from .vision.ssim import SSIM

__all__ = [
    "FID",
    "HSIC",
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
    "Bootstrap",
    "BySlice",
    "CalibrationError",
    "CharacterErrorRate",
    "ClassificationReport",
    "CohenKappa",
    "CommonObjectDetectionMetrics",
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
    "InceptionScore",
    "Interval",
    "IoU",
    "JSDivergence",
    "JaccardIndex",
    "KLDivergence",
    "Loss",
    "MatthewsCorrCoef",
    "MaximumMeanDiscrepancy",
    "MeanAbsoluteError",
    "MeanAveragePrecision",
    "MeanPairwiseDistance",
    "MeanSquaredError",
    "Metric",
    "MetricGroup",
    "MetricUsage",
    "MetricsLambda",
    "MultiLabelConfusionMatrix",
    "MutualInformation",
    "ObjectDetectionAvgPrecisionRecall",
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
    "Weighted",
    "WordErrorRate",
    "clustering",
    "cmAccuracy",
    "cmPrecision",
    "cmRecall",
    "coco_tensor_list_to_dict_list",
    "fairness",
    "from_torchmetrics",
    "mIoU",
    "nlp",
    "rec_sys",
    "regression",
    "segmentation",
    "statistics",
]

offer_at_ignites_paths(vars(regression) | vars(clustering) | vars(fairness) | globals())
