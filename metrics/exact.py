"""Arithmetic for terms and formulas that gives the same bits however the samples were batched."""

import math
from fractions import Fraction

import torch

from .kernels.terms import product_remainder
from .row_sums import in_pieces, sum_each_sample, sum_over_elements

__all__ = [
    "Exact",
    "divide",
    "exponential",
    "in_pieces",
    "product_parts",
    "square_root",
    "sum_each_sample",
    "sum_over_elements",
    "to_float",
]

Exact = Fraction | int | float
"""A total. It is a float only if it is NaN or infinite."""


def _settle_kernels() -> None:
    """MKL picks its kernels at the first call. If threads share that call, one can get half the digits.

    One element takes one thread. See https://github.com/pytorch/pytorch/issues/188792.
    """
    one = torch.ones(1, dtype=torch.float64, device="cpu")
    for function in (torch.exp, torch.expm1, torch.log, torch.log2, torch.sqrt):
        function(one)


_settle_kernels()


def to_float(value: Exact) -> float:
    """Rounds a total to the nearest float. One that is too large becomes infinite."""
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def divide(numerator: Exact, denominator: Exact) -> Exact:
    """Divides two totals without rounding. Division by zero gives an infinity or NaN, as it does in torch."""
    if numerator != numerator or denominator != denominator:
        return math.nan
    if abs(denominator) == math.inf:
        return math.nan if abs(numerator) == math.inf else Fraction(0)
    if denominator == 0 or abs(numerator) == math.inf:
        return (
            math.nan if numerator == 0 else math.inf if (numerator > 0) == (denominator >= 0) else -math.inf
        )
    return Fraction(numerator) / Fraction(denominator)


def square_root(value: Exact) -> float:
    """Returns the float nearest to the true square root of a total, or NaN if the total is negative."""
    if isinstance(value, float) or value < 0:
        return math.sqrt(value) if value >= 0 else math.nan
    # The root gets more bits than a float has. A last odd bit stands for all that follow them.
    shift = max(64 - (value.numerator.bit_length() - value.denominator.bit_length()) // 2, 0)
    scaled, remainder = divmod(value.numerator << 2 * shift, value.denominator)
    root = math.isqrt(scaled)
    return to_float(Fraction(root | bool(remainder or root * root != scaled), 1 << shift))


def exponential(value: Exact) -> float:
    """Returns e to the power of a total. A result that is too large becomes infinite."""
    try:
        return math.exp(to_float(value))
    except OverflowError:
        return math.inf


def product_parts(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the rounded product of two float64 tensors, and its rounding error.

    ``Sum(*product_parts(a, b))`` adds up the exact products. The error is lost where a product overflows or
    is subnormal.
    """
    return a * b, product_remainder(a, b)
