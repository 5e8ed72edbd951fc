"""Arithmetic for terms and formulas that gives the same bits however the samples were batched."""

import math
from collections.abc import Callable
from fractions import Fraction

import torch

Exact = Fraction | int | float
"""A total. It is a float only if it is NaN or infinite."""

_MOST_BLOCKS = 4
_NARROWEST_BLOCK = 1 << 12
_ELEMENTS_IN_CACHE = 1 << 18
_ELEMENTS_ON_ACCELERATOR = 1 << 24


def _settle_kernels() -> None:
    """MKL picks its kernels at the first call. If threads share that call, one can get half the digits.

    One element takes one thread. See https://github.com/pytorch/pytorch/issues/188792.
    """
    one = torch.ones(1, dtype=torch.float64, device="cpu")
    for function in (torch.exp, torch.expm1, torch.log, torch.log2, torch.sqrt):
        function(one)


_settle_kernels()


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


def sum_over_elements(term: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
    """For each sample, the float64 sum of an elementwise function. It gets copies, to work on in place.

    Large samples are cut into blocks, which are added from left to right, so that no float64 copy of
    the whole batch is ever made. The order still depends on the sample's shape alone.
    """
    length = math.prod(tensors[0].shape[1:])
    width = min(max(-(-length // _MOST_BLOCKS), _NARROWEST_BLOCK), length)

    def sum_blocks(*rows: torch.Tensor) -> torch.Tensor:
        first, *others = zip(*(tensor.split(width, 1) for tensor in rows), strict=True)
        total = term(*(part.to(torch.float64, copy=True) for part in first))
        # Reused memory is still in the cache.
        copies: list[torch.Tensor] = [torch.empty_like(total) for _ in rows if others]
        running = total
        for block in others:
            if (size := block[0].shape[1]) < width:
                running, copies = total[:, :size], [copy[:, :size] for copy in copies]
            running += term(*map(torch.Tensor.copy_, copies, block))
        return sum_each_sample(total)

    return in_pieces(sum_blocks, [tensor.reshape(len(tensor), length) for tensor in tensors], width)


def in_pieces(
    function: Callable[..., torch.Tensor], tensors: list[torch.Tensor], elements_per_row: int
) -> torch.Tensor:
    """Applies a row-wise function to as many rows at a time as keep its intermediates in the cache."""
    room = _ELEMENTS_IN_CACHE if tensors[0].is_cpu else _ELEMENTS_ON_ACCELERATOR
    pieces = zip(*(tensor.split(max(room // elements_per_row, 1)) for tensor in tensors), strict=True)
    return torch.cat([function(*piece) for piece in pieces])


def to_float(value: Exact) -> float:
    """Rounds once, to the nearest float. What is too large becomes infinite."""
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def divide(numerator: Exact, denominator: Exact) -> Exact:
    """Divides without rounding. Division by zero gives an infinity or NaN, as it does in torch."""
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
    """The float nearest to the true root. That of a negative number is NaN."""
    if isinstance(value, float) or value < 0:
        return math.sqrt(value) if value >= 0 else math.nan
    # The root gets more bits than a float has. A last odd bit stands for all that follow them.
    shift = max(64 - (value.numerator.bit_length() - value.denominator.bit_length()) // 2, 0)
    scaled, remainder = divmod(value.numerator << 2 * shift, value.denominator)
    root = math.isqrt(scaled)
    return to_float(Fraction(root | bool(remainder or root * root != scaled), 1 << shift))


def exponential(value: Exact) -> float:
    """e to the power of a total. What is too large becomes infinite."""
    try:
        return math.exp(to_float(value))
    except OverflowError:
        return math.inf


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
