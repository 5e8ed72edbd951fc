"""Arithmetic for terms and formulas that gives the same bits however the samples were batched."""

import math
from fractions import Fraction

import torch

Exact = Fraction | int | float
"""A total. It is a float only if it is NaN or infinite."""


def sum_each_sample(elements: torch.Tensor) -> torch.Tensor:
    """Sums all but the first dimension, in an order that depends on the sample's shape alone.

    torch's own sum splits its work by the size of the batch and the number of threads.
    """
    rows = elements.reshape(len(elements), math.prod(elements.shape[1:]))
    if rows.shape[1] == 0:
        return rows.new_zeros(len(rows))
    while (length := rows.shape[1]) > 1:
        half = length // 2
        halved = rows[:, :half] + rows[:, half : 2 * half]
        if length % 2:
            halved[:, 0] += rows[:, -1]
        rows = halved
    return rows[:, 0]


def to_float(value: Exact) -> float:
    """Rounds once, to the nearest float. What is too large becomes infinite."""
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def divide(numerator: Exact, denominator: Exact) -> Exact:
    """Divides without rounding. Division by zero gives an infinity or NaN, as it does in torch."""
    if denominator == 0:
        return (
            math.nan if numerator == 0 or numerator != numerator else math.inf if numerator > 0 else -math.inf
        )
    if isinstance(numerator, float) or isinstance(denominator, float):
        return to_float(numerator) / to_float(denominator)
    return Fraction(numerator, denominator)


def product_parts(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The rounded product of float64 tensors and its rounding error, whose `Sum` is the exact product.

    This is Dekker's product. The error is lost where the product overflows or is subnormal.
    """
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    return product, error.nan_to_num_(0.0, 0.0, 0.0)


def _halves(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Two parts of at most 26 bits each, whose products are exact."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high
