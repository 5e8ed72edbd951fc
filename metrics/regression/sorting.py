"""Ranks and inversions, from NumPy's sort of plain integers, which is vectorised."""

import numpy as np

_FEWEST_TO_PACK = 1 << 10
_SMALLEST_RUN = 16


def order_and_ties(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices that sort float64 values, and how many of them each distinct value has."""
    order = _order_of(values)
    in_order = values[order]
    is_new = in_order[1:] != in_order[:-1]
    if is_new.all():
        return order, np.ones(len(values), np.int64)
    return order, np.diff(np.flatnonzero(np.concatenate([[True], is_new, [True]])))


def inversions(places: np.ndarray) -> int:
    """Counts the pairs in which the larger number comes first. The numbers are from 0 to below their count.

    As in a merge sort, neighbouring runs are joined. Each number of the later run moves forward by as many
    places as it has larger ones in the earlier.
    """
    count = len(places)
    keys = np.full(
        -(-count // _SMALLEST_RUN) * _SMALLEST_RUN, 2 * count, np.int32 if count < 2**30 else np.int64
    )
    np.left_shift(places, 1, out=keys[:count], casting="unsafe")
    columns = np.ascontiguousarray(keys.reshape(-1, _SMALLEST_RUN).T)
    total = sum(np.count_nonzero(columns[:-gap] > columns[gap:]) for gap in range(1, _SMALLEST_RUN))
    run = _SMALLEST_RUN
    while run < len(keys):
        whole = len(keys) - len(keys) % (2 * run)
        total += _join(keys[:whole].reshape(-1, 2 * run), run) + _join(keys[None, whole:], run)
        run *= 2
    return int(total)


def _join(pairs: np.ndarray, run: int) -> int:
    """Sorts each row, and counts the inversions between its first ``run`` keys and the others."""
    rows, length = pairs.shape
    if not rows or length <= run:
        return 0
    # The lowest bit marks the later run, and keeps it behind equal numbers.
    pairs[:, run:] |= 1
    pairs.sort()
    is_later = pairs & 1
    pairs ^= is_later
    places_before = rows * (length * (length - 1) - run * (run - 1)) // 2
    return places_before - int(is_later.sum(0, pairs.dtype) @ np.arange(length, dtype=np.int64))


def _order_of(values: np.ndarray) -> np.ndarray:
    """Values that came as float32 or as integers have room for their index in their lowest bits."""
    bits, room = values.view(np.int64), (1 << len(values).bit_length()) - 1
    if len(values) < _FEWEST_TO_PACK or np.bitwise_or.reduce(bits) & room:
        return values.argsort()
    # As integers, negative floats are in falling order.
    keys = bits >> 63
    keys &= 2**63 - 1 - room
    keys ^= bits
    keys |= np.arange(len(values))
    keys.sort()
    keys &= room
    return keys
