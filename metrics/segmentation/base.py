"""What the four share: from a score for each image and class to the result, and MONAI's arguments."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from ignite.engine import Engine
from ignite.metrics import MetricUsage
from ignite.metrics.metric import EpochWise

from ...common.arguments import check_choice, check_int
from ...distributed.discovery import GroupLike
from ..core.feed import Feed
from ..core.metric import Device, Metric, Terms, Totals
from ..core.modes import without_grad
from ..core.partial_results import warn_of_result
from ..core.settings import ReadOnly, Setting
from ..exact import Exact, divide, sum_each_sample, to_float
from ..statistics import Count, Samples, Statistic, Sum
from .inputs import CountedBatch, Masks, split_lists

_REDUCTIONS = "mean", "mean_batch", "sum", "sum_batch"
_REDUCTIONS_BY_IMAGE = "none", "mean_channel", "sum_channel"
_UNSUPPORTED = {
    "get_not_nans": (False, "per_sample gives NaN for each image that is left out, so count those"),
    "ignore_index": (None, "Clear those voxels in the one-hot y_pred and y, in output_transform"),
    "per_component": (False, "It scores whole classes. Use MONAI's metric for connected components"),
}
"""MONAI's default, which is accepted, and what to do instead."""


def check_bool(name: str, value: Any) -> bool:
    check_choice(name, value, (True, False))
    return bool(value)


def _check_reduction(name: str, value: Any) -> str:
    if value in _REDUCTIONS_BY_IMAGE:
        raise ValueError(
            f'{name}="{value}" has a result for each image. Use per_sample for that: '
            'Predictions({"score": metric.per_sample}) has them in the data set\'s order, '
            'and with reduction="mean_batch" for each class.'
        )
    check_choice(name, value, _REDUCTIONS)
    # It may be a member of MONAI's enum.
    return _REDUCTIONS[_REDUCTIONS.index(value)]


class ImageMetric(Metric):
    """Scores each class of each image. A score of NaN is left out."""

    inputs: Any = Masks()
    terms_are_per_sample = True
    ignored_arguments = ("save_details",)
    reduction = Setting(_check_reduction, needs_reset=True)
    include_background = ReadOnly(lambda metric: metric.inputs.include_background)
    num_classes = ReadOnly(lambda metric: metric.inputs.num_classes)
    save_details = ReadOnly(lambda metric: metric._saves_details)

    def __init__(
        self,
        include_background: bool,
        reduction: str,
        num_classes: int | None,
        output_transform: Callable[..., Any],
        save_details: bool,
        device: Device,
        group: GroupLike,
        unsupported: Mapping[str, Any],
    ) -> None:
        for name, value in unsupported.items():
            if name not in _UNSUPPORTED:
                raise TypeError(f"{type(self).__name__} has no argument {name!r}")
            if value is not _UNSUPPORTED[name][0]:
                raise ValueError(f"{type(self).__name__} does not support {name}. {_UNSUPPORTED[name][1]}.")
        self.inputs = replace(
            self.inputs,
            include_background=check_bool("include_background", include_background),
            num_classes=None if num_classes is None else check_int("num_classes", num_classes, 1),
        )
        self._saves_details = check_bool("save_details", save_details)
        self.reduction = reduction
        super().__init__(output_transform, device, group=group)
        self._metric_identity.note_argument("reduction", self.reduction)

    def _scores(self, batch: Any) -> torch.Tensor:
        """(images, classes), in float64."""
        raise NotImplementedError

    def _warn_of_empty_masks(self, total: Totals) -> None:
        raise NotImplementedError

    def update(self, output: Any) -> None:
        is_batch = type(output) is tuple and len(output) == 2 and type(output[0]) is torch.Tensor
        if is_batch and type(output[1]) is torch.Tensor and not self._reads_columns:
            super().update(output)
            return
        parts = self._parts_of(output)
        # No image is added until all have been checked.
        if len(parts) > 1:
            layouts = {self.inputs.check(*self.inputs.unpack(part)) for part in parts}
            if len(layouts) > 1:
                raise ValueError(f"The images must be alike, but have {' and '.join(sorted(layouts))}")
        for part in parts:
            super().update(part)

    def terms(self, batch: CountedBatch) -> Terms:
        scores = self._scores(batch)
        is_scored = ~scores.isnan()
        values, classes = scores.where(is_scored, 0), is_scored.sum(1)
        terms: dict[str, Statistic] = {
            "left_out": Count(classes == 0),
            "infinite": Count((scores == math.inf).any(1)),
        }
        if batch.keeps_details:
            has_nan = batch.overlaps.strays.isnan().any(1, keepdim=True)
            terms["details"] = Samples(scores.masked_fill(has_nan, math.nan).float(), ordered=False)
        if self.reduction.endswith("batch"):
            return terms | {"scores": Sum(values), "scored": Count(is_scored)}
        sums = sum_each_sample(values)
        return terms | {"scores": Sum(sums if self.reduction == "sum" else sums / classes.clamp(min=1))}

    def formula(self, total: Totals) -> Any:
        self._warn_of_empty_masks(total)
        if not self.reduction.endswith("batch"):
            return self._reduced([total.scores], [total.count - total.left_out])[0]
        results = self._reduced(total.scores, total.scored.tolist())
        # As MONAI's handlers do, it gives a lone class as a number.
        return results[0] if len(results) == 1 else torch.tensor(results, dtype=torch.float64, device="cpu")

    def attach(self, engine: Engine, name: str, usage: str | MetricUsage = EpochWise()) -> None:  # noqa: B008
        """Attaches the metric. With ``save_details``, it also writes ``state.metric_details[name]``."""
        super().attach(engine, name, usage)
        if self._saves_details:
            # Only its own feed keeps them, so they do not burden a wrapper that it is also in.
            self._rank_state.release_feeds()
            self._feed = Feed(replace(self.inputs, keeps_details=True), [self])

    def _write_result(self, engine: Engine, name: str) -> None:
        if not self._saves_details:
            super()._write_result(engine, name)
            return
        details = vars(engine.state).setdefault("metric_details", {})
        details.pop(name, None)
        state = self._rank_state
        state.merged = merged = self._over_all_ranks("compute")
        try:
            super()._write_result(engine, name)
        finally:
            state.merged = None
        # Rank 0's images come first, as do their names when MetricsSaver gathers them.
        # Samples that were merged in or loaded may have come without.
        for scores in merged.values().get("details", ()):
            if len(scores) == self.num_samples:
                details[name] = scores

    def _take(self, output: Any) -> None:
        self.update(without_grad(self._output_transform, output))

    def _parts_of(self, output: Any) -> list[Any]:
        return split_lists(self._from_mapping(output) if isinstance(output, Mapping) else output)

    def _reduced(self, sums: list[Exact], counts: list[Exact]) -> list[float]:
        if self.reduction.startswith("sum"):
            return list(map(to_float, sums))
        if not all(counts):
            places = [place for place, count in enumerate(counts) if not count]
            where = f" at the places {places}" if len(counts) > 1 else ""
            self._warn(f"is NaN{where}, since every image was left out for an empty mask. Check the labels.")
        return [to_float(divide(each, count)) for each, count in zip(sums, counts, strict=True)]

    def _warn(self, text: str) -> None:
        warn_of_result(f"{type(self).__name__} {text}", stacklevel=5)


def share_of_images(count: Exact, total: Totals) -> str:
    """With weights, these are sums of them."""
    return f"{float(count):.12g} of {float(total.count):.12g} images"
