"""Puts rows in the order of their values: by the first element, then by the second, and so on.

Floats are compared by their bits, which tells -0.0 from 0.0 and gives each NaN a place. NumPy sorts
integers many times faster than it finds their order, so whatever must move with them goes into their bits.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ..kernels.loading import kernels_serve
from ..kernels.pairs import pack, packed, unpack, unpacked

_FEWEST_ROWS = 1 << 9
_ROWS_IN_CACHE = 1 << 14
_LEADING_KEYS = 16
_FLOATS_LIKE = {torch.int32: torch.float32, torch.int64: torch.float64}
_NARROW_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def sorted_rows(columns: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """The tensors are on the host, and stay as they were."""
    if _are_many(columns) and len(columns) == 1 and _is_sorted_as_integers(columns[0]):
        return (_sorted_alone(columns[0]),)
    if _are_many(columns) and len(columns) == 2 and all(map(_fits_32_bits, columns)):
        return _sorted_pairs(*columns)
    order = torch.from_numpy(order_of_rows(columns))
    return tuple(column[order] for column in columns)


def order_of_rows(columns: Sequence[torch.Tensor]) -> np.ndarray:
    """The indices that sort them, for a formula that needs no sorted copy."""
    if _are_many(columns) and _has_few_ties(firsts := columns[0].reshape(len(columns[0]), -1)[:, 0]):
        return _order_by_first_key(firsts, columns)
    return _order_by_all_keys(columns)


def _are_many(columns: Sequence[torch.Tensor]) -> bool:
    return len(columns[0]) >= _FEWEST_ROWS and columns[0].numel() > 0


def _keys_of(column: torch.Tensor) -> np.ndarray:
    """One row of integers for each element of a sample."""
    keys = column.reshape(len(column), -1)
    return (_flipped(keys.double().view(torch.int64).numpy()) if keys.is_floating_point() else keys.numpy()).T


def _flipped(bits: np.ndarray) -> np.ndarray:
    """From the bits of floats to integers in the same order, and back."""
    flips = bits >> (8 * bits.itemsize - 1)
    flips &= np.iinfo(bits.dtype).max
    flips ^= bits
    return flips


def _is_sorted_as_integers(column: torch.Tensor) -> bool:
    """Whether it has one element in a row, which its key gives back. A NaN's bits may change on the way."""
    if column.numel() != len(column):
        return False
    if column.dtype in _NARROW_FLOATS:
        return not column.sum().isnan() or not column.isnan().any()
    return column.dtype is torch.float64 or column.dtype in _INTEGERS


def _fits_32_bits(column: torch.Tensor) -> bool:
    if column.dtype is torch.float64 or not _is_sorted_as_integers(column):
        return False
    return column.dtype is not torch.int64 or (int(column.min()) >= -(2**31) and int(column.max()) < 2**31)


def _sorted_alone(column: torch.Tensor) -> torch.Tensor:
    bits = _bits_of(column, torch.int64 if column.element_size() == 8 else torch.int32)
    keys = _flipped(bits) if column.is_floating_point() else bits.copy()
    keys.sort()
    # A copy is aligned as torch's tensors are, which the last bits of a matrix product may depend on.
    return _from_bits(
        torch.from_numpy(_flipped(keys) if column.is_floating_point() else keys).clone(), column
    )


def _sorted_pairs(first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, ...]:
    highs, lows = _bits_of(first, torch.int32), _bits_of(second, torch.int32)
    flips = (2**31 - 1) * first.is_floating_point(), (2**31 - 1) * second.is_floating_point()
    pairs = np.empty(len(first), np.int64)
    results = [_new_bits(len(pairs)) for _ in range(2)]
    sorted_highs, sorted_lows = (result.numpy() for result in results)
    if kernels_serve(first, second):
        pack(highs, lows, flips, pairs)
        pairs.sort()
        unpack(pairs, flips, sorted_highs, sorted_lows)
    else:
        pieces = [slice(start, start + _ROWS_IN_CACHE) for start in range(0, len(pairs), _ROWS_IN_CACHE)]
        for rows in pieces:
            pairs[rows] = packed(highs[rows].astype(np.int64), lows[rows].astype(np.int64), flips)
        pairs.sort()
        for rows in pieces:
            sorted_highs[rows], sorted_lows[rows] = unpacked(pairs[rows], flips)
    return tuple(map(_from_bits, results, (first, second)))


def _new_bits(length: int) -> torch.Tensor:
    """Aligned as torch's memory is. NumPy's has huge pages, so it is filled in a fraction of the time."""
    room = np.empty(length + 16, np.int32)
    start = -room.ctypes.data % 64 // 4
    return torch.from_numpy(room[start : start + length])


def _bits_of(column: torch.Tensor, integers: torch.dtype) -> np.ndarray:
    values = column.to(_FLOATS_LIKE[integers] if column.is_floating_point() else integers)
    return values.reshape(-1).contiguous().view(integers).numpy()


def _from_bits(bits: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    values = bits.view(_FLOATS_LIKE[bits.dtype]) if like.is_floating_point() else bits
    return values.to(like.dtype).view(like.shape)


def _order_by_all_keys(columns: Sequence[torch.Tensor]) -> np.ndarray:
    if columns[0].shape[1:].numel() <= 2 * _LEADING_KEYS or not len(columns[0]):
        return _lexical_order(columns)
    # The first elements of wide rows settle most of the order, even after a ReLU.
    keys = _keys_of(columns[0].flatten(1)[:, :_LEADING_KEYS])
    order = np.lexsort(keys[::-1])
    keys = keys[:, order]
    return _with_ties_settled(order, (keys[:, 1:] == keys[:, :-1]).all(0), columns, _lexical_order)


def _lexical_order(columns: Sequence[torch.Tensor]) -> np.ndarray:
    return np.lexsort([key for column in columns for key in _keys_of(column)][::-1])


def _has_few_ties(firsts: torch.Tensor) -> bool:
    """Among 8 * sqrt(n) values, about 32 are repeats if each of the n has one equal."""
    sample = _keys_of(firsts[:: max(math.isqrt(len(firsts)) // 8, 1)])[0]
    return len(sample) - len(np.unique(sample)) < 32


def _order_by_first_key(firsts: torch.Tensor, columns: Sequence[torch.Tensor]) -> np.ndarray:
    """Sorts by as many of its bits as fit beside an index. Only the ties need the other keys."""
    keys = _keys_of(firsts)[0]
    keys = keys if keys.itemsize == 8 else keys.astype(np.int64)
    words, index_bits = (keys - keys.min()).view(np.uint64), len(keys).bit_length()
    words >>= max(int(words.max()).bit_length() + index_bits - 64, 0)
    words <<= index_bits
    words |= np.arange(len(words), dtype=np.uint64)
    words.sort()
    order = (words & (1 << index_bits) - 1).view(np.int64)
    words >>= index_bits
    return _with_ties_settled(order, words[1:] == words[:-1], columns, _order_by_all_keys)


def _with_ties_settled(
    order: np.ndarray,
    is_like_next: np.ndarray,
    columns: Sequence[torch.Tensor],
    order_of: Callable[[Sequence[torch.Tensor]], np.ndarray],
) -> np.ndarray:
    is_like_next = np.concatenate([[False], is_like_next, [False]])
    if len(ties := np.flatnonzero(is_like_next[1:] | is_like_next[:-1])):
        rows = order[ties]
        order[ties] = rows[order_of([column[torch.from_numpy(rows)] for column in columns])]
    return order
