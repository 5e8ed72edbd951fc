"""Object detection, and mean average precision."""

from .coco import CommonObjectDetectionMetrics, ObjectDetectionAvgPrecisionRecall
from .inputs import coco_tensor_list_to_dict_list
from .mean_average_precision import MeanAveragePrecision

__all__ = [
    "CommonObjectDetectionMetrics",
    "MeanAveragePrecision",
    "ObjectDetectionAvgPrecisionRecall",
    "coco_tensor_list_to_dict_list",
]
