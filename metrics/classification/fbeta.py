"""The F score, and a report of it beside precision and recall."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...common.arguments import check_choice, check_int, check_number, identity
from ...distributed.discovery import GroupLike
from ..core.metric import Device, Totals
from .outcomes import FromCounts, Outcomes, check_ignore_absent
from .precision_recall import AVERAGES, Precision, Recall

_MEAN = "macro avg"


class Fbeta(FromCounts):
    """The F score, a weighted harmonic mean of precision and recall. ``Fbeta(1)`` is the F1 score.

    ::

        (1 + β²) TP / ((1 + β²) TP + β² FN + FP)

    It takes the inputs of `Accuracy`. A class that never occurs has a score of 0. The result is a float, or a
    float64 tensor by class if ``average`` is False or None.

    >>> metric = Fbeta(1.0)
    >>> metric.update(([1, 1, 0, 1], [1, 0, 1, 1]))
    >>> metric.compute()
    0.6666666666666666

    Args:
        beta: How many times as much recall matters as precision. It must be finite and above 0.
        average: True is the mean of the scores that False gives, so for binary inputs it is the score of
            class 1 alone. False, None, "macro", "micro" and "weighted" are as in `Precision`.
        precision: A `Precision` without an average, whose counts to share. It then decides the output
            transform, the device, the form of the labels and the group, and giving any of those here too is
            an error. ``ignore_absent`` is not taken from it.
        recall: A `Recall` to share in the same way. One of the two is enough.
        is_multilabel: As in `Precision`.
        ignore_index: As in `Precision`.
        ignore_absent: As in `Precision`.
        num_classes: As in `Precision`.
        class_dim: As in `Precision`.
    """

    def __init__(
        self,
        beta: float,
        average: bool | str | None = True,
        precision: Precision | None = None,
        recall: Recall | None = None,
        output_transform: Callable[..., Any] | None = None,
        device: Device | None = None,
        *,
        is_multilabel: bool = False,
        ignore_index: int | None = None,
        ignore_absent: bool = False,
        num_classes: int | None = None,
        class_dim: int = 1,
        group: GroupLike = None,
    ) -> None:
        check_choice("average", average, AVERAGES)
        self._beta, self._average = _check_beta(beta), average
        self._ignore_absent = check_ignore_absent(ignore_absent, average)
        options: dict[str, Any] = {
            "output_transform": output_transform,
            "device": device,
            "is_multilabel": is_multilabel or None,
            "ignore_index": ignore_index,
            "num_classes": num_classes,
            "class_dim": None if check_int("class_dim", class_dim) == 1 else class_dim,
            "group": group,
        }
        options = {name: value for name, value in options.items() if value is not None}
        shared = [*_without_average(precision, Precision), *_without_average(recall, Recall)]
        if shared and options:
            raise ValueError(f"With precision or recall, give {' and '.join(options)} to them, not to Fbeta")
        self._both_classes = not isinstance(average, bool) or any(each._average is None for each in shared)
        super().__init__(*(shared or [Precision(**options)]))
        self._device = self.args[0]._device

    def formula(self, total: Totals, other: Totals | None = None) -> Any:
        if other is not None and not torch.equal(total.outcomes, other.outcomes):
            raise ValueError(
                "The precision and the recall of Fbeta must see the same predictions and targets"
            )
        outcomes = Outcomes.of(total, both_classes=self._both_classes)
        return outcomes.averaged(outcomes.fbeta(self._beta), self._average, self._ignore_absent)


class ClassificationReport(FromCounts):
    """A report of `Precision`, `Recall` and `Fbeta` for each class, with their means under "macro avg".

    It takes the inputs of `Accuracy`. The result is JSON text, or a dict with ``output_dict=True``.

    >>> metric = ClassificationReport(output_dict=True, labels=["cat", "dog"])
    >>> metric.update(([[9, 1], [6, 4], [2, 8]], [0, 1, 1]))
    >>> metric.compute()["dog"]
    {'precision': 1.0, 'recall': 0.5, 'f1-score': 0.6666666666666666}

    Args:
        beta: The beta of the F score, which also names its entry, such as "f1-score".
        output_dict: Returns a dict instead of its JSON text. `Bootstrap` needs the dict.
        is_multilabel: As in `Precision`.
        labels: A name for each class. By default the classes are named "0", "1" and so on.
        ignore_index: As in `Precision`.
        ignore_absent: Leaves absent classes out of the means, as in `Precision`. They keep their own entries.
        num_classes: As in `Precision`.
        class_dim: As in `Precision`.
    """

    def __init__(
        self,
        beta: float = 1,
        output_dict: bool = False,
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        is_multilabel: bool = False,
        labels: Sequence[str] | None = None,
        metrics_result_mode: str = "both",
        *,
        ignore_index: int | None = None,
        ignore_absent: bool = False,
        num_classes: int | None = None,
        class_dim: int = 1,
        group: GroupLike = None,
    ) -> None:
        self._beta, self._f_name, self._output_dict = _check_beta(beta), f"f{beta}-score", output_dict
        self._unfit_for = () if output_dict else ("Bootstrap",)
        self._labels = [] if labels is None else list(labels)
        if len({*self._labels, _MEAN}) <= len(self._labels):
            raise ValueError(f"labels must differ from each other and from {_MEAN!r}, got {labels!r}")
        self._ignore_absent = check_ignore_absent(ignore_absent)
        inputs: dict[str, Any] = {
            "ignore_index": ignore_index,
            "num_classes": num_classes,
            "class_dim": class_dim,
        }
        counts = Precision(output_transform, False, is_multilabel, device, **inputs, group=group)
        super().__init__(counts, metrics_result_mode=metrics_result_mode)

    def formula(self, total: Totals) -> Any:
        outcomes = Outcomes.of(total)
        classes = len(outcomes.hits)
        labels = self._labels or list(map(str, range(classes)))
        if len(labels) < classes:
            raise ValueError(f"ClassificationReport has {len(labels)} labels for {classes} classes")
        names = ("precision", "recall", self._f_name)
        scores = (outcomes.precision(), outcomes.recall(), outcomes.fbeta(self._beta))
        rows = zip(
            *([*each.each(), outcomes.mean(each, self._ignore_absent)] for each in scores), strict=True
        )
        return {
            label: dict(zip(names, row, strict=True))
            for label, row in zip([*labels[:classes], _MEAN], rows, strict=True)
        }

    def _combine(self) -> Any:
        report = super()._combine()
        return report if self._output_dict else json.dumps(report)


def _check_beta(beta: float) -> float:
    if math.isinf(check_number("beta", beta, 0, inclusive=False)):
        raise ValueError("beta must be finite. Recall is the limit for an infinite one.")
    return float(beta)


def _without_average(metric: Any, kind: type[Precision | Recall]) -> list[Precision | Recall]:
    if metric is None:
        return []
    name = kind.__name__.lower()
    if not isinstance(metric, kind):
        raise TypeError(f"{name} must be instep's {kind.__name__}, got {type(metric)}")
    if metric._average:
        raise ValueError(f"{name} must have average=False, got {metric._average!r}")
    return [metric]
