"""Average precision and recall of an object detector, as COCO defines them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ...common.arguments import check_choice, check_int, identity
from ...distributed.discovery import GroupLike
from ..core.metric import Device, Metric, Terms, Totals
from ..core.overrides import warn_of_unused_hooks
from ..core.partial_results import is_computing_parts, warn_of_result
from ..core.results import spoil
from ..core.settings import ReadOnly, Setting
from ..kernels.boxes import overlap
from ..statistics import Samples
from .inputs import BoxBatch, Boxes
from .matching import AREAS, match
from .mean_average_precision import IGNITES_HOOKS
from .outcomes import Ranking
from .thresholds import Thresholds, compare_across_ranks, sorted_thresholds

# To the bit those of pycocotools, in which 0.9 is 0.8999999999999999.
_IOU_THRESHOLDS, _RECALL_LEVELS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)
_SIZES = {"S": "small", "M": "medium", "L": "large"}
_MOST_CLASSES = 2**31
_MOST_LEEWAY = 0.01


def _box_iou(pred_boxes: torch.Tensor, gt_boxes: torch.Tensor, iscrowd: torch.Tensor) -> torch.Tensor:
    """With a row for each detection, and a column for each object."""
    detections, objects, is_crowd = (
        each.cpu().double().numpy(force=True) for each in (pred_boxes, gt_boxes, iscrowd)
    )
    return torch.from_numpy(overlap(detections.T[:, :, None], objects.T, is_crowd != 0)).to(pred_boxes.device)


class _OfMatchedBoxes(Metric):
    """Matches each image once for all its area ranges and thresholds, and keeps the outcomes."""

    terms_are_per_sample = True
    _areas: tuple[str, ...] = tuple(AREAS)
    _iou_thresholds = _IOU_THRESHOLDS
    _most_detections = 100

    def __init__(
        self, num_classes: int, output_transform: Callable[..., Any], device: Device, group: GroupLike
    ) -> None:
        if check_int("num_classes", num_classes, 1) > _MOST_CLASSES:
            raise ValueError(f"num_classes must be at most {_MOST_CLASSES:,}, got {num_classes:,}")
        self.inputs = Boxes(int(num_classes))
        # Whatever skip_unrolling says, a list is one of images.
        super().__init__(output_transform, device, skip_unrolling=False, group=group)

    def terms(self, batch: BoxBatch) -> Terms:
        outcomes = match(batch, self._areas, self._iou_thresholds, self._most_detections)
        return {"outcomes_v1": Samples(*map(torch.from_numpy, outcomes), ordered=False)}

    def _ranking(self, total: Totals) -> Ranking:
        ranking = Ranking(total.outcomes_v1)
        if ranking.leeway(case=0) > _MOST_LEEWAY:
            warn_of_result(
                f"{type(self).__name__} has so many hits and false alarms with equal scores that their order "
                f"could move the average precision by over {_MOST_LEEWAY}. It mixes them evenly, and "
                "pycocotools may give more. If the scores were rounded, as in bfloat16, work them out in "
                "float32 or give the logits.",
                stacklevel=4,
            )
        return ranking

    def _cases(self, area: str) -> range:
        start = self._areas.index(area) * len(self._iou_thresholds)
        return range(start, start + len(self._iou_thresholds))

    def _mean(self, results: np.ndarray, area: str) -> float:
        """Over the thresholds, and the classes that have objects."""
        if known := results[~np.isnan(results)].tolist():
            return math.fsum(known) / len(known)
        if not is_computing_parts():
            return -1.0
        # Among the results of resamples or of single images, -1 would pass for a number.
        warn_of_result(f"{type(self).__name__} has no {'' if area == 'all' else f'{area} '}objects to find")
        return math.nan


class ObjectDetectionAvgPrecisionRecall(_OfMatchedBoxes):
    """The average precision (mAP) and average recall of an object detector, by COCO's rules.

    The result is the pair of floats ``(average precision, average recall)`` for one area range. Both are
    means over the IoU thresholds, and over the classes that have objects. `CommonObjectDetectionMetrics`
    gives all twelve of COCO's numbers at once.

    It takes ``(y_pred, y)``, two lists with a dict for each image. A prediction has the keys "bbox" (x1, y1,
    x2, y2), "scores" and "labels", and a target has "bbox" and "labels". The
    :doc:`catalogue </reference/catalogue>` has the optional keys, and the rules for equal scores, bad boxes
    and memory.

    >>> metric = ObjectDetectionAvgPrecisionRecall(iou_thresholds=[0.5, 0.9])
    >>> y_pred = [{"bbox": [[0, 0, 10, 8], [50, 50, 60, 60]], "scores": [0.8, 0.9], "labels": [3, 3]}]
    >>> metric.update((y_pred, [{"bbox": [[0, 0, 10, 10]], "labels": [3]}]))
    >>> metric.compute()
    (0.25, 0.5)

    Resampling raises the average precision, so with many classes `Bootstrap` warns that its interval is
    shifted. The shift cancels in the difference of two models, ``Bootstrap(a[0] - b[0])``.

    Args:
        iou_thresholds: The overlaps that a match needs. By default 0.5, 0.55, ..., 0.95.
        rec_thresholds: The average precision is the mean, over these recalls, of the best precision that
            reaches each. By default 0, 0.01, ..., 1.
        num_classes: Labels run from 0 to ``num_classes - 1``.
        max_detections_per_image_per_class: Only this many detections count, from the highest score down.
        area_range: The objects to find: "small" (up to 32² pixels), "medium" (from there to 96²), "large" or
            "all".
        skip_unrolling: Has no effect.
    """

    rec_thresholds: Any = Setting(sorted_thresholds)
    class_mean = ReadOnly(lambda _: None)
    box_iou = ReadOnly(lambda _: _box_iou, "It matches upright boxes only")

    def __init__(
        self,
        iou_thresholds: Thresholds | None = None,
        rec_thresholds: Thresholds | None = None,
        num_classes: int = 80,
        max_detections_per_image_per_class: int = 100,
        area_range: str = "all",
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        *,
        group: GroupLike = None,
    ) -> None:
        warn_of_unused_hooks(self, "_match_area_range", *IGNITES_HOOKS)
        check_choice("area_range", area_range, AREAS)
        self._areas = (area_range,)
        if iou_thresholds is not None:
            self._iou_thresholds = sorted_thresholds("iou_thresholds", iou_thresholds).numpy()
        self.rec_thresholds = _RECALL_LEVELS if rec_thresholds is None else rec_thresholds
        compare_across_ranks(self, iou_thresholds=iou_thresholds, rec_thresholds=rec_thresholds)
        most = max_detections_per_image_per_class
        self._most_detections = check_int("max_detections_per_image_per_class", most, 1)
        super().__init__(num_classes, output_transform, device, group)

    def formula(self, total: Totals) -> Any:
        ranking, (area,) = self._ranking(total), self._areas
        precisions = ranking.precisions(self._cases(area), self.rec_thresholds.numpy())
        return self._mean(precisions, area), self._mean(ranking.recalls(self._cases(area)), area)


class CommonObjectDetectionMetrics(_OfMatchedBoxes):
    """The twelve numbers of COCO's summary for an object detector, as a dict of floats.

    It takes the inputs of `ObjectDetectionAvgPrecisionRecall`, and follows its rules and defaults. Each image
    is matched once for all twelve. The keys are:

    - "AP@50..95", "AP@50" and "AP@75": the average precision over all IoU thresholds, and at two of them.
    - "AR-1", "AR-10" and "AR-100": the average recall with at most that many detections of a class in each
      image.
    - "AP-S", "AP-M", "AP-L", "AR-S", "AR-M" and "AR-L": both for small, medium and large objects.

    A number for which there are no objects to find is -1.

    >>> metric = CommonObjectDetectionMetrics()
    >>> y_pred = [{"bbox": [[0, 0, 10, 7.2]], "scores": [0.8], "labels": [3]}]
    >>> metric.update((y_pred, [{"bbox": [[0, 0, 10, 10]], "labels": [3]}]))
    >>> result = metric.compute()
    >>> result["AP@50..95"], result["AP@50"], result["AP@75"], result["AR-S"], result["AR-L"]
    (0.5, 1.0, 0.0, 0.5, -1.0)

    Args:
        num_classes: Labels run from 0 to ``num_classes - 1``.
        skip_unrolling: Has no effect.

    Attributes:
        metrics: A dict with the keys "S", "M", "L", "1" and "10". Each value has a ``compute`` that gives the
            average precision and recall of that part.
        ap_50_95: Such an object for all areas and 100 detections.
    """

    def __init__(
        self,
        num_classes: int = 80,
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        skip_unrolling: bool = True,
        *,
        group: GroupLike = None,
    ) -> None:
        super().__init__(num_classes, output_transform, device, group)

    metrics = ReadOnly(
        lambda whole: (
            {key: _Part(whole, area) for key, area in _SIZES.items()}
            | {str(most): _Part(whole, "all", most) for most in (1, 10)}
        )
    )
    ap_50_95 = ReadOnly(lambda whole: _Part(whole, "all"))

    def formula(self, total: Totals) -> Any:
        ranking, cases = self._ranking(total), self._cases("all")
        precisions = ranking.precisions(cases, _RECALL_LEVELS)
        results = {
            "AP@50..95": self._mean(precisions, "all"),
            "AR-100": self._mean(ranking.recalls(cases), "all"),
            "AP@50": self._mean(precisions[0], "all"),
            "AP@75": self._mean(precisions[5], "all"),
        }
        for key, area in _SIZES.items():
            results[f"AP-{key}"], results[f"AR-{key}"] = self._pair(ranking, area)
        return results | {f"AR-{most}": self._mean(ranking.recalls(cases, most), "all") for most in (1, 10)}

    def _pair(self, ranking: Ranking, area: str, most: int | None = None) -> Sequence[float]:
        precisions = ranking.precisions(self._cases(area), _RECALL_LEVELS, most)
        return self._mean(precisions, area), self._mean(ranking.recalls(self._cases(area), most), area)


class _Part:
    """Stands for a member of ignite's, which is a group of six metrics. It has no samples of its own."""

    def __init__(self, whole: CommonObjectDetectionMetrics, area: str, most: int | None = None) -> None:
        self._whole, self._area, self._most = whole, area, most

    def compute(self) -> Sequence[float]:
        total = self._whole._merged_totals(type(self._whole).__name__)
        pair = self._whole._pair(Ranking(total.outcomes_v1), self._area, self._most)
        return spoil(pair) if self._whole._rank_state.saw_nan else pair
