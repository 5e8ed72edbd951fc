"""Precision and recall. They keep three counts for each class, and no square table."""

from collections.abc import Callable
from typing import Any

from ...common.arguments import check_choice, identity
from ...distributed.discovery import GroupLike
from ..core.metric import Device, Terms, Totals
from ..core.settings import ReadOnly
from ..statistics import Sum
from .accuracy import OfLabels
from .inputs import Labels
from .labels import LabelBatch
from .outcomes import Outcomes, check_ignore_absent
from .ratios import Ratios

AVERAGES = (False, None, True, "macro", "micro", "weighted")


class _ShareOfHits(OfLabels):
    eps = ReadOnly(lambda _: 1e-20, "Nothing is added to a denominator, and 0 / 0 is 0")
    _scores: Callable[[Outcomes], Ratios]
    _errors: int
    """Which row of the outcomes counts against the score."""

    def __init__(
        self,
        output_transform: Callable[..., Any] = identity,
        average: bool | str | None = False,
        is_multilabel: bool = False,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        *,
        ignore_index: int | None = None,
        ignore_absent: bool = False,
        num_classes: int | None = None,
        class_dim: int = 1,
        group: GroupLike = None,
    ) -> None:
        check_choice("average", average, (*AVERAGES, "samples"))
        if average == "samples" and not is_multilabel:
            raise ValueError("average='samples' needs is_multilabel=True")
        self._average, self._ignore_absent = average, check_ignore_absent(ignore_absent, average)
        self.inputs = Labels(is_multilabel, ignore_index, num_classes=num_classes, class_dim=class_dim)
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: LabelBatch) -> Terms:
        if self._average != "samples":
            return {"outcomes": batch.outcomes}
        hits, errors = batch.outcomes_by_row[:, 0], batch.outcomes_by_row[:, self._errors]
        return {"shares": Sum(hits / (hits + errors).clamp(min=1))}

    def formula(self, total: Totals) -> Any:
        if self._average == "samples":
            return total.shares / total.count
        outcomes = Outcomes.of(total, both_classes=self._average is not False)
        return outcomes.averaged(self._scores(outcomes), self._average, self._ignore_absent)


class Precision(_ShareOfHits):
    """The share of the predictions of a class that are right.

    ::

        TP / (TP + FP)

    It takes the inputs of `Accuracy`. A class that was never predicted has a precision of 0. The result is a
    float64 tensor by class if ``average`` is False or None, and otherwise a float.

    >>> metric = Precision(average="macro")
    >>> metric.update(([[9, 1, 0], [6, 3, 1], [0, 2, 8]], [0, 1, 2]))
    >>> metric.compute()
    0.5

    It keeps three counts for each class and no square table, so 100,000 classes take 2.4 MB.

    Args:
        average: How the classes are combined.

            - False gives each class's score, but for binary inputs only that of class 1.
            - None is the same, but gives both classes of binary inputs.
            - "macro" or True is the mean over the classes.
            - "weighted" weights each class by its number of targets.
            - "micro" pools the counts of all classes.
            - "samples" is the mean of each sample's own score, and needs ``is_multilabel``.

        is_multilabel: Both sides are zeros and ones of shape (N, labels, ...).
        ignore_index: Targets with this value are left out.
        ignore_absent: The mean leaves out the classes or labels that are in neither the targets nor the
            predictions of any rank. Otherwise they count as 0. What is predicted for an ignored target does
            not make a class present. If no class is left, the mean is NaN, with a warning. It makes no
            difference to "micro" and "weighted", and is refused where there is no mean over classes.
        num_classes: Lets predictions also be class ids, as in `Accuracy`.
        class_dim: The dimension of the classes. With -1, scores have the shape (N, ..., classes), such as
            (batch, tokens, classes).
    """

    _scores = staticmethod(Outcomes.precision)
    _errors = 2


class Recall(_ShareOfHits):
    """The share of the targets of a class that are found, also called sensitivity.

    ::

        TP / (TP + FN)

    A class that was never the target has a recall of 0. The inputs, the arguments and the form of the result
    are those of `Precision`.

    >>> metric = Recall(average=None)
    >>> metric.update(([0, 1, 0], [0, 1, 1]))
    >>> metric.compute().tolist()
    [1.0, 0.5]
    """

    _scores = staticmethod(Outcomes.recall)
    _errors = 1
