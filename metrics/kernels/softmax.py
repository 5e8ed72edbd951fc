"""The softmax of many rows, a few at a time. torch's exp and log run between the kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .elements import bits_of, elements_at, from_bits, readable
from .loading import kernel
from .rows import Term, filling, summing
from .terms import itself, quotient

_WEIGHTS_IN_CACHE = 1 << 16


def sum_over_softmax(
    term: Term | None, sides: Sequence[torch.Tensor], probabilities: torch.Tensor | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For matrices of logits of one shape: each row's largest and its total, by side, and its sum of terms.

    The term gets the first side's weight and total, and then each side's logit, largest and log(total).
    That side's probabilities are written too, if there is room for them.
    """
    logits, (count, classes) = [*map(readable, sides)], sides[0].shape
    if any(each is not None and each.shape != (count, classes) for each in (*logits, probabilities)):
        raise ValueError(f"Expected matrices of one shape, got {[each.shape for each in logits]}")
    step = min(-(-_WEIGHTS_IN_CACHE // (len(sides) * classes)), count or 1)
    largest, totals, sums = np.empty((len(sides), count)), np.empty((len(sides), count)), np.empty((1, count))
    weights, logs, exp_of_weights, log_of_totals = _room_for(len(sides), step, classes)
    for start in range(0, count, step):
        rows = slice(start, start + step)
        if count - start < step:
            weights, logs, exp_of_weights, log_of_totals = _room_for(len(sides), count - start, classes)
        for side, matrix in enumerate(logits):
            _shift(weights[side], largest[side, rows], matrix[rows])
        exp_of_weights()
        summing(itself)(logs.reshape(1, -1), classes, classes, (weights.reshape(-1, classes),))
        totals[:, rows] = logs
        operands = [weights[0], totals[0, rows]]
        if probabilities is not None:
            filling(quotient)(probabilities.numpy()[rows], tuple(operands))
        if term is not None:
            log_of_totals()
            for side, matrix in enumerate(logits):
                operands += matrix[rows], largest[side, rows], logs[side]
            summing(term)(sums[:, rows], classes, classes, tuple(operands))
    largest[np.isnan(totals) & np.isfinite(largest)] = np.nan
    return largest, totals, sums[0]


def _room_for(sides: int, rows: int, classes: int) -> tuple[np.ndarray, np.ndarray, Any, Any]:
    """For weights and totals, with torch's functions that work on them in place."""
    weights = torch.empty(sides, rows, classes, dtype=torch.float64, device="cpu")
    totals = weights.new_empty(sides, rows)
    return weights.numpy(), totals.numpy(), weights.exp_, totals.log_


@kernel
def _shift(shifted: np.ndarray, largest: np.ndarray, logits: np.ndarray) -> None:
    """Takes each row's largest from it. It may pass over a NaN, which then shows in the row's total."""
    for row in range(len(logits)):
        # Integers in the order of the floats have a maximum that is vectorised.
        highest = -(2**63)
        for column in range(logits.shape[1]):
            highest = max(highest, _in_order(bits_of(elements_at((logits,), row, column)[0])))
        largest[row] = top = from_bits(_in_order(highest))
        for column in range(logits.shape[1]):
            shifted[row, column] = elements_at((logits,), row, column)[0] - top


def _in_order(bits: int) -> int:
    return bits ^ (bits >> 63 & (2**63 - 1))
