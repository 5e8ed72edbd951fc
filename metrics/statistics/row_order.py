"""Puts rows in the order of their values: by the first element, then by the second, and so on.

Floats are compared by their bits, which tells -0.0 from 0.0 and gives each NaN a place. NumPy sorts
integers many times faster than it finds their order, so whatever must move with them goes into their bits.
"""

import sys
from collections.abc import Iterator, Sequence

import numpy as np
import torch

_FEWEST_ROWS = 1 << 9
# The index of a row and that of its run of ties must leave room in 64 bits.
_MOST_ROWS = 1 << 31
_ROWS_IN_CACHE = 1 << 16
_NARROW_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def sorted_rows(columns: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """The tensors are on the host, and stay as they were."""
    if not _FEWEST_ROWS <= len(columns[0]) < _MOST_ROWS:
        order = np.lexsort([key for column in columns for key in _keys_of(column)][::-1])
    elif len(columns) == 1 and _is_sorted_as_integers(columns[0]):
        return (_sorted_alone(columns[0]),)
    elif len(columns) == 2 and all(map(_fits_32_bits, columns)):
        return _sorted_pairs(*columns)
    else:
        order = _order_by_refining(columns)
    return tuple(column.index_select(0, torch.from_numpy(order)) for column in columns)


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
    return _from_keys(np.sort(_as_keys(column, is_wide=column.element_size() == 8)), column)


def _sorted_pairs(first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, ...]:
    pairs = np.empty((len(first), 2), np.int32)
    low, high = pairs.T if sys.byteorder == "little" else pairs.T[::-1]
    pieces = [slice(start, start + _ROWS_IN_CACHE) for start in range(0, len(pairs), _ROWS_IN_CACHE)]
    for rows in pieces:
        # The low half counts as unsigned.
        high[rows] = _as_keys(first[rows], is_wide=False)
        low[rows] = _as_keys(second[rows], is_wide=False) ^ -(2**31)
    pairs.view(np.int64).reshape(-1).sort()
    results = first.new_empty(first.shape), second.new_empty(second.shape)
    for rows in pieces:
        for result, keys in zip(results, (high[rows].copy(), low[rows] ^ -(2**31)), strict=True):
            result[rows] = _from_keys(keys, result[rows])
    return results


def _as_keys(column: torch.Tensor, is_wide: bool) -> np.ndarray:
    integers = torch.int64 if is_wide else torch.int32
    if column.is_floating_point():
        return _flipped((column if is_wide else column.float()).reshape(-1).view(integers).numpy())
    return column.reshape(-1).to(integers).numpy()


def _from_keys(keys: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    values = _flipped(keys).view(f"f{keys.itemsize}") if like.is_floating_point() else keys
    return torch.from_numpy(values).to(like.dtype).view(like.shape)


def _order_by_refining(columns: Sequence[torch.Tensor]) -> np.ndarray:
    """Sorts by as many leading bits as fit beside an index, and then only the ties by the next ones."""
    order = np.arange(len(columns[0]))
    # The places in the order that are not settled, and for each the number of its run of ties.
    places, runs = order.copy(), np.zeros(len(order), np.uint64)
    for elements in _elements_of(columns):
        keys = _keys_of(elements[torch.from_numpy(order[places])])[0].astype(np.int64)
        if elements.dtype is torch.uint64:
            keys ^= -(2**63)
        keys = (keys - keys.min()).view(np.uint64)
        bits_left = int(keys.max()).bit_length()
        while bits_left:
            index_bits = len(places).bit_length()
            taken = min(bits_left, 64 - index_bits - int(runs[-1]).bit_length())
            bits_left -= taken
            packed = (runs << taken | keys >> bits_left) << index_bits | np.arange(len(keys), dtype=np.uint64)
            packed.sort()
            moves = (packed & (1 << index_bits) - 1).view(np.int64)
            order[places] = order[places[moves]]
            packed >>= index_bits
            is_first = np.concatenate([[True], packed[1:] != packed[:-1], [True]])
            if not len(ties := np.flatnonzero(~(is_first[:-1] & is_first[1:]))):
                return order
            places, runs = places[ties], is_first[ties].cumsum(dtype=np.uint64) - 1
            keys = keys[moves[ties]] & (1 << bits_left) - 1
    return order


def _elements_of(columns: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    for column in columns:
        rows = column.reshape(len(column), -1)
        yield from (rows[:, index] for index in range(rows.shape[1]))
