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
from itertools import chain

import torch

from .kernels import rows as kernels
from .kernels import terms
from .kernels.elements import as_tuple
from .kernels.loading import kernels_serve
from .kernels.rows import Term

_MOST_BLOCKS = 4
_NARROWEST_BLOCK = 1 << 12
_SHORT_ROW = 32
_ELEMENTS_IN_CACHE = 1 << 17
_ELEMENTS_ON_ACCELERATOR = 1 << 24


def sum_each_sample(elements: torch.Tensor) -> torch.Tensor:
    """Sums all dimensions but the first, in an order that depends only on the shape of a sample.

    Use it in ``terms`` in place of torch's ``sum``, whose rounding can change with the size of the batch.

    >>> sum_each_sample(torch.tensor([[1.0, 2.0], [3.0, 4.0]])).tolist()
    [3.0, 7.0]
    """
    rows = elements.reshape(len(elements), math.prod(elements.shape[1:]))
    if rows.shape[1] == 0:
        return rows.new_zeros(len(rows))
    if rows.shape[1] > 1 and rows.dtype == torch.float64 and kernels_serve(rows):
        return kernels.sum_rows(terms.itself, rows.shape[1], rows.shape, rows)
    return _halved(rows)


def sum_over_elements(term: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
    """Returns, for each sample, the float64 sum of an elementwise function of the tensors.

    It works through large samples block by block, so it never makes a float64 copy of the whole batch. As
    in `sum_each_sample`, the order of the additions depends only on the shape of a sample.

    >>> sum_over_elements(lambda a, b: a.sub_(b).abs_(), torch.ones(2, 3), torch.zeros(2, 3)).tolist()
    [3.0, 3.0]

    Args:
        term: The function. It gets a float64 copy of a block of each tensor, which it may change in place.
        *tensors: Tensors of one shape, with a row for each sample.
    """
    length = math.prod(tensors[0].shape[1:])
    matrices = [tensor.reshape(len(tensor), length) for tensor in tensors]
    return in_pieces(partial(_sum_blocks, term, False), matrices, _width_of_blocks(length))


def sum_in_blocks(term: Term, a: torch.Tensor, b: torch.Tensor, *constants: float) -> torch.Tensor:
    """`sum_over_elements` for one of `terms`, and two matrices. Several values give a row for each."""
    width = _width_of_blocks(a.shape[1])
    if kernels_serve(a, b):
        return kernels.sum_rows(term, width, a.shape, a, b, *constants)

    with_constants = partial(_sum_blocks, lambda *copies: term(*copies, *constants), True)
    sums = in_pieces(with_constants, [a, b], width)
    return sums if sums.ndim == 1 else sums.T.contiguous()


def sum_terms(term: Term, *operands: torch.Tensor) -> torch.Tensor:
    """`sum_each_sample` of one of `terms`. A vector has an element for each row of the matrices."""
    if kernels_serve(*operands):
        return kernels.sum_rows(term, operands[0].shape[1], operands[0].shape, *operands)
    return _halved(term(*map(_as_column_or_matrix, operands)), is_own=True)


def each_term(term: Term, *vectors: torch.Tensor) -> torch.Tensor:
    """A new float64 vector, from a term that leaves its arguments as they are."""
    if kernels_serve(*vectors):
        return kernels.each_term(term, *vectors)
    return in_pieces(lambda *pieces: term(*map(torch.Tensor.double, pieces)), list(vectors), 1, copies=4)


def in_pieces(
    function: Callable[..., torch.Tensor], tensors: list[torch.Tensor], elements_per_row: int, copies: int = 1
) -> torch.Tensor:
    """Applies a row-wise function to a few rows at a time, to keep its temporaries small, and joins the rows.

    On the CPU a piece fits in the cache. On an accelerator pieces are larger, to need few operations.

    Args:
        function: Gets the same rows of each tensor, and returns a tensor with a row for each of them.
        tensors: Tensors with equally many rows.
        elements_per_row: How many elements the function works on for one row.
        copies: How many temporaries of that size should fit in the CPU's cache together.
    """
    room = _ELEMENTS_IN_CACHE // copies if tensors[0].is_cpu else _ELEMENTS_ON_ACCELERATOR
    rows = -(-room // elements_per_row)
    if len(tensors[0]) <= rows:
        return function(*tensors)
    pieces = map(function, *(each.split(rows) for each in tensors))
    # Small results that were kept until the end would lodge in the freed memory, and keep it from reuse.
    first = next(pieces)
    results = first.new_empty(len(tensors[0]), *first.shape[1:])
    for part, piece in zip(results.split(rows), chain([first], pieces), strict=True):
        part.copy_(piece)
    return results


def divided(tensor: torch.Tensor, number: float) -> torch.Tensor:
    """CUDA divides by a plain number by multiplying with its reciprocal, which rounds twice."""
    return tensor / torch.full_like(tensor, number)


def _width_of_blocks(length: int) -> int:
    return min(max(-(-length // _MOST_BLOCKS), _NARROWEST_BLOCK), length)


def _sum_blocks(term: Term, is_ours: bool, *matrices: torch.Tensor) -> torch.Tensor:
    """A user's term may need its copies in the tensors' layout, and may return what must not change."""
    width = _width_of_blocks(matrices[0].shape[1])
    first, *others = zip(*(matrix.split(width, 1) for matrix in matrices), strict=True)
    totals = as_tuple(term(*(_in_float64(part, may_transpose=is_ours) for part in first)))
    # Reused memory is still in the cache.
    copies = [torch.empty_like(totals[0]) for _ in matrices if others]
    running = totals
    for block in others:
        if (size := block[0].shape[1]) < width:
            running, copies = ([each[:, :size] for each in group] for group in (totals, copies))
        for total, values in zip(
            running, as_tuple(term(*map(torch.Tensor.copy_, copies, block))), strict=True
        ):
            total.add_(values)
    if len(totals) == 1:
        return _halved(totals[0], is_own=is_ours)
    # Stacked, they take fewer operations, but one more pass over them.
    if totals[0].is_cpu:
        return torch.stack([_halved(total, is_own=True) for total in totals], 1)
    return _halved(torch.stack(totals, 1), is_own=True)


def _in_float64(matrix: torch.Tensor, may_transpose: bool) -> torch.Tensor:
    """A copy, laid out as `_halved` would."""
    if may_transpose and matrix.is_cpu and matrix.shape[1] <= _SHORT_ROW < len(matrix):
        return matrix.T.to(torch.float64, copy=True, memory_format=torch.contiguous_format).T
    return matrix.to(torch.float64, copy=True)


def _halved(rows: torch.Tensor, is_own: bool = False) -> torch.Tensor:
    """Halves the last dimension. It works in place on what is its own, while that is large."""
    while (length := rows.shape[-1]) > 1:
        half, is_short = length // 2, length <= _SHORT_ROW
        if is_short and rows.is_cpu and rows.stride(-1) == 1 and rows.shape[-2] > _SHORT_ROW:
            # torch has a cost for each stretch of memory, so the samples are laid side by side.
            rows = rows.mT.contiguous().mT
        first, second, odd = rows.split_with_sizes([half, half, length % 2], -1)
        rows, is_own = (
            first.add_(second) if is_own and not is_short else first + second,
            not rows.requires_grad,
        )
        if length % 2:
            rows[..., :1].add_(odd)
    return rows[..., 0]


def _as_column_or_matrix(operand: torch.Tensor) -> torch.Tensor:
    return operand[:, None] if operand.ndim == 1 else operand
