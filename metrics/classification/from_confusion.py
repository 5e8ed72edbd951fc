"""Scores that share a `ConfusionMatrix`: those of segmentation, and accuracy, precision and recall.

They use its counts whatever its ``average``, and give float64 tensors.
"""

from typing import Any

import torch
from ignite.exceptions import NotComputableError

from ...common.arguments import check_choice, check_int
from ..core.errors import also_value_error
from ..core.metric import Totals
from ..core.partial_results import is_computing_parts
from .confusion import ConfusionMatrix
from .outcomes import FromCounts, Outcomes, check_ignore_absent
from .ratios import Ratios


class _FromConfusion(FromCounts):
    _takes_mean = _ignore_absent = False

    def __init__(self, cm: ConfusionMatrix, ignore_index: int | None = None) -> None:
        if not isinstance(cm, ConfusionMatrix):
            raise TypeError(f"cm must be instep's ConfusionMatrix, got {type(cm)}")
        with also_value_error():
            if ignore_index is not None and check_int("ignore_index", ignore_index, 0) >= cm.num_classes:
                raise ValueError(
                    f"ignore_index must be a class from 0 to {cm.num_classes - 1}, got {ignore_index}"
                )
        self._ignore_index = ignore_index
        super().__init__(cm)

    def formula(self, total: Totals) -> Any:
        # Scores of 0 would put such a sample or slice among the worst.
        if is_computing_parts() and not total.matrix.any():
            raise NotComputableError(f"{type(self).__name__} has no target within its classes")
        outcomes = Outcomes.of_confusion(total.matrix).without(self._ignore_index)
        scores = self._scores(outcomes)
        if self._takes_mean:
            return torch.tensor(outcomes.mean(scores, self._ignore_absent), dtype=torch.float64, device="cpu")
        return scores.tensor()

    def _scores(self, outcomes: Outcomes) -> Ratios:
        raise NotImplementedError


class IoU(_FromConfusion):
    """The intersection over union of each class, with the pixels of all images pooled.

    ::

        TP / (TP + FP + FN)

    The result is a float64 tensor by class, with 0 for a class that never occurs. `MeanIoU` scores each image
    separately, which gives another number.

    >>> metric = IoU(ConfusionMatrix(3), ignore_index=0)
    >>> metric.update(([[9, 1, 0], [0, 6, 4], [1, 8, 1]], [0, 1, 2]))
    >>> metric.compute().tolist()
    [0.5, 0.0]

    Args:
        cm: The `ConfusionMatrix` whose counts to use. Several metrics may share one.
        ignore_index: A class to leave out of the result. Its pixels still count against the other classes. To
            leave pixels out, give them a label outside the classes, such as 255.
    """

    def _scores(self, outcomes: Outcomes) -> Ratios:
        return outcomes.jaccard()


class JaccardIndex(IoU):
    """The Jaccard index of each class, which is another name for `IoU` and takes its arguments.

    >>> metric = JaccardIndex(ConfusionMatrix(2))
    >>> metric.update(([[9, 1], [6, 4], [2, 8]], [0, 1, 1]))
    >>> metric.compute().tolist()
    [0.5, 0.5]
    """


class mIoU(IoU):
    """The mean of `IoU` over the classes, as a float64 tensor with one number.

    >>> metric = mIoU(ConfusionMatrix(3))
    >>> metric.update(([[9, 1, 0], [0, 6, 4], [1, 8, 1]], [0, 1, 2]))
    >>> metric.compute().item()
    0.5

    Args:
        cm: The `ConfusionMatrix` whose counts to use.
        ignore_index: A class to leave out of the mean, as in `IoU`.
        ignore_absent: Leaves out the classes that have no count in the matrix, neither as targets nor as
            predictions. Otherwise they count as 0. If no class is left, the mean is NaN, with a warning.
    """

    _takes_mean = True

    def __init__(
        self, cm: ConfusionMatrix, ignore_index: int | None = None, *, ignore_absent: bool = False
    ) -> None:
        self._ignore_absent = check_ignore_absent(ignore_absent)
        super().__init__(cm, ignore_index)


class DiceCoefficient(_FromConfusion):
    """The Dice coefficient of each class, with the pixels of all images pooled.

    ::

        2 TP / (2 TP + FP + FN)

    The result is a float64 tensor by class, with 0 for a class that never occurs. `MeanDice` scores each
    image separately, which gives another number.

    >>> metric = DiceCoefficient(ConfusionMatrix(2))
    >>> metric.update(([[9, 1], [6, 4], [2, 8], [3, 7]], [0, 1, 1, 1]))
    >>> metric.compute().tolist()
    [0.6666666666666666, 0.8]

    Args:
        cm: The `ConfusionMatrix` whose counts to use.
        ignore_index: A class to leave out of the result, as in `IoU`.
    """

    def _scores(self, outcomes: Outcomes) -> Ratios:
        return outcomes.fbeta(1)


class cmAccuracy(_FromConfusion):
    """The accuracy from a confusion matrix: the sum of its diagonal over the sum of all its entries.

    The result is a float64 tensor with one number.

    >>> metric = cmAccuracy(ConfusionMatrix(2))
    >>> metric.update(([[9, 1], [6, 4], [2, 8], [3, 7]], [0, 1, 1, 1]))
    >>> metric.compute().item()
    0.75

    Args:
        cm: The `ConfusionMatrix` whose counts to use.
    """

    _takes_mean = True

    def __init__(self, cm: ConfusionMatrix) -> None:
        super().__init__(cm)

    def _scores(self, outcomes: Outcomes) -> Ratios:
        return Ratios([sum(outcomes.hits)], [sum(outcomes.actual)])


class _MeanOrEach(_FromConfusion):
    def __init__(self, cm: ConfusionMatrix, average: bool = True, *, ignore_absent: bool = False) -> None:
        check_choice("average", average, (True, False))
        self._takes_mean, self._ignore_absent = average, check_ignore_absent(ignore_absent, average)
        super().__init__(cm)


class cmPrecision(_MeanOrEach):
    """The precision from a confusion matrix, ``TP / (TP + FP)``, as a float64 tensor.

    >>> metric = cmPrecision(ConfusionMatrix(2))
    >>> metric.update(([[9, 1], [6, 4], [2, 8]], [0, 1, 1]))
    >>> metric.compute().item()
    0.75

    Args:
        cm: The `ConfusionMatrix` whose counts to use.
        average: True gives the mean over the classes, and False gives each class's precision.
        ignore_absent: Leaves the classes that never occur out of the mean, as in `mIoU`.
    """

    def _scores(self, outcomes: Outcomes) -> Ratios:
        return outcomes.precision()


class cmRecall(_MeanOrEach):
    """The recall from a confusion matrix, ``TP / (TP + FN)``, as a float64 tensor.

    >>> metric = cmRecall(ConfusionMatrix(2), average=False)
    >>> metric.update(([[9, 1], [6, 4], [2, 8]], [0, 1, 1]))
    >>> metric.compute().tolist()
    [1.0, 0.5]

    Args:
        cm: The `ConfusionMatrix` whose counts to use.
        average: True gives the mean over the classes, and False gives each class's recall.
        ignore_absent: Leaves the classes that never occur out of the mean, as in `mIoU`.
    """

    def _scores(self, outcomes: Outcomes) -> Ratios:
        return outcomes.recall()
