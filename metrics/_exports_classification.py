from . import rec_sys
from .classification.accuracy import TopKCategoricalAccuracy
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
from .rec_sys import NDCG, HitRate

__all__ = [
    "NDCG",
    "ROC_AUC",
    "AveragePrecision",
    "ClassificationReport",
    "CohenKappa",
    "ConfusionMatrix",
    "DiceCoefficient",
    "Fbeta",
    "HitRate",
    "IoU",
    "JaccardIndex",
    "MatthewsCorrCoef",
    "MultiLabelConfusionMatrix",
    "Precision",
    "PrecisionRecallCurve",
    "Recall",
    "RocCurve",
    "TopKCategoricalAccuracy",
    "cmAccuracy",
    "cmPrecision",
    "cmRecall",
    "mIoU",
    "rec_sys",
]
