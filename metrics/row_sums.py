"""Sums over a sample's elements. The order of the additions is part of the result, and never changes.

*Halving:* element i + n // 2 is added to element i, and an odd last element then to the first, until one
is left. *Blocks:* the sample is cut into at most 4 blocks of equal width, 4,096 or more, of which only the
last may be shorter. They are added element by element from left to right, and the result is halved.

Both depend on the sample's shape alone. torch's own sum splits its work by the size of the batch and the
number of threads.
"""

import math
from collections.abc import Callable
from functools import partial

import torch

from .kernels import rows as kernels
from .kernels import terms
from .kernels.loading import kernels_serve
from .kernels.rows import Term

_MOST_BLOCKS = 4
_NARROWEST_BLOCK = 1 << 12
_ELEMENTS_IN_CACHE = 1 << 17
_ELEMENTS_ON_ACCELERATOR = 1 << 24


def sum_each_sample(elements: torch.Tensor) -> torch.Tensor:
    """Sums all but the first dimension, in an order that depends on the sample's shape alone."""
    rows = elements.reshape(len(elements), math.prod(elements.shape[1:]))
    if rows.shape[1] == 0:
        return rows.new_zeros(len(rows))
    if rows.shape[1] > 1 and rows.dtype == torch.float64 and kernels_serve(rows):
        return kernels.sum_rows(terms.itself, rows.shape[1], rows.shape, rows)
    return _halved(rows)


def sum_over_elements(term: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
    """For each sample, the float64 sum of an elementwise function. It gets copies, to work on in place.

    Large samples are cut into blocks, which are added from left to right, so that no float64 copy of
    the whole batch is ever made. The order still depends on the sample's shape alone.
    """
    length = math.prod(tensors[0].shape[1:])
    matrices = [tensor.reshape(len(tensor), length) for tensor in tensors]
    return in_pieces(partial(_sum_blocks, term), matrices, _width_of_blocks(length))


def sum_in_blocks(term: Term, a: torch.Tensor, b: torch.Tensor, *constants: float) -> torch.Tensor:
    """`sum_over_elements` for one of `terms`, and two matrices. Several values give a column for each."""
    width = _width_of_blocks(a.shape[1])
    if kernels_serve(a, b):
        return kernels.sum_rows(term, width, a.shape, a, b, *constants)

    def stacked(*copies: torch.Tensor) -> torch.Tensor:
        values = term(*copies, *constants)
        return torch.stack(values) if isinstance(values, tuple) else values

    return in_pieces(partial(_sum_blocks, stacked), [a, b], width, kernels.number_of_values(term) ** 2)


def sum_terms(term: Term, *operands: torch.Tensor) -> torch.Tensor:
    """`sum_each_sample` of one of `terms`. A vector has an element for each row of the matrices."""
    if kernels_serve(*operands):
        return kernels.sum_rows(term, operands[0].shape[1], operands[0].shape, *operands)
    return _halved(term(*map(_as_column_or_matrix, operands)))


def in_pieces(
    function: Callable[..., torch.Tensor], tensors: list[torch.Tensor], elements_per_row: int, copies: int = 1
) -> torch.Tensor:
    """Applies a row-wise function to as many rows at a time as keep its intermediates small.

    On the CPU that many ``copies`` of a piece stay in the cache. An accelerator needs few operations instead.
    """
    room = _ELEMENTS_IN_CACHE // copies if tensors[0].is_cpu else _ELEMENTS_ON_ACCELERATOR
    rows = -(-room // elements_per_row)
    if len(tensors[0]) <= rows:
        return function(*tensors)
    return torch.cat(
        [function(*piece) for piece in zip(*(each.split(rows) for each in tensors), strict=True)]
    )


def divided(tensor: torch.Tensor, number: float) -> torch.Tensor:
    """CUDA divides by a plain number by multiplying with its reciprocal, which rounds twice."""
    return tensor / torch.full_like(tensor, number)


def _width_of_blocks(length: int) -> int:
    return min(max(-(-length // _MOST_BLOCKS), _NARROWEST_BLOCK), length)


def _sum_blocks(term: Callable[..., torch.Tensor], *matrices: torch.Tensor) -> torch.Tensor:
    width = _width_of_blocks(matrices[0].shape[1])
    first, *others = zip(*(matrix.split(width, 1) for matrix in matrices), strict=True)
    total = term(*(part.to(torch.float64, copy=True) for part in first))
    # Reused memory is still in the cache.
    copies = [total.new_empty(first[0].shape) for _ in matrices if others]
    running = total
    for block in others:
        if (size := block[0].shape[1]) < width:
            running, copies = total[..., :size], [copy[:, :size] for copy in copies]
        running += term(*map(torch.Tensor.copy_, copies, block))
    return _halved(total).movedim(-1, 0)


def _halved(rows: torch.Tensor) -> torch.Tensor:
    while (length := rows.shape[-1]) > 1:
        half = length // 2
        halved = rows[..., :half] + rows[..., half : 2 * half]
        if length % 2:
            halved[..., 0].add_(rows[..., -1])
        rows = halved
    return rows[..., 0]


def _as_column_or_matrix(operand: torch.Tensor) -> torch.Tensor:
    return operand[:, None] if operand.ndim == 1 else operand
