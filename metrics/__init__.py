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
from .core.ignite_paths import offer_at_ignites_paths
from .core.ignite_style import reinit__is_reduced as reinit__is_reduced
from .core.ignite_style import sync_all_reduce as sync_all_reduce
from .core.metric import Metric
from .core.metric_group import MetricGroup
from .core.metrics_lambda import MetricsLambda
from .distances.distributions import Entropy, JSDivergence, KLDivergence, MutualInformation
from .distances.vectors import CosineSimilarity, MeanPairwiseDistance
from .general.accumulation import Average, GeometricAverage, VariableAccumulation
from .general.epoch_metric import EpochMetric
from .general.epoch_metric import EpochMetricWarning as EpochMetricWarning
from .general.frequency import Frequency
from .general.loss import Loss
from .general.running_average import RunningAverage
from .nlp import Bleu, CharacterErrorRate, Perplexity, Rouge, RougeL, RougeN
from .rec_sys import NDCG, HitRate
from .regression import FractionalBias
from .regression.base import _BaseRegression as _BaseRegression
from .regression.elementwise import MeanAbsoluteError, MeanSquaredError, RootMeanSquaredError
from .vision.psnr import PSNR
from .vision.ssim import SSIM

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
    "Bootstrap",
    "BySlice",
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
    "Interval",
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
    "Weighted",
    "cmAccuracy",
    "cmPrecision",
    "cmRecall",
    "clustering",
    "fairness",
    "mIoU",
    "nlp",
    "rec_sys",
    "regression",
    "segmentation",
    "statistics",
]

for _path in ("detection", "gan", "bridge", "nlp", "distances.embeddings", "classification.calibration"):
    _family = __import__(f"{__name__}.{_path}", fromlist=["__all__"])
    globals().update({_name: getattr(_family, _name) for _name in _family.__all__})
    __all__ += [_name for _name in _family.__all__ if _name not in __all__]

offer_at_ignites_paths(vars(regression) | vars(clustering) | vars(fairness) | globals())
