"""Counts into tables."""

import numpy as np

from .elements import elements_at
from .loading import kernel


@kernel
def count_cells(table: np.ndarray, cells: np.ndarray, where: np.ndarray) -> bool:
    """Adds 1 to each cell that counts, and all do if ``where`` is empty. Stops at one outside the table."""
    takes_all = len(where) == 0
    for entry in range(len(cells)):
        # Adding 0 is quicker than a branch, which an irregular mask would mislead.
        cell, one = np.uint64(cells[entry]), 1 if takes_all else np.int64(where[entry] != 0)
        if cell < np.uint64(len(table)):
            table[cell] += one
        elif one:
            return False
    return True


@kernel
def count_ones(first: np.ndarray, second: np.ndarray, ignored: float) -> tuple[int, int, int, int, int]:
    """Passes over the pairs whose second is ignored.

    Counts the ones in both, in the second and in the first, all pairs, and those not of zeros and ones.
    """
    kept = both = in_first = in_second = others = 0
    for i in range(min(len(first), len(second))):
        a, b = elements_at((first, second), i, 0)
        is_kept = b != ignored
        kept += is_kept
        both += is_kept & (a == 1) & (b == 1)
        in_first += is_kept & (a == 1)
        in_second += is_kept & (b == 1)
        others += is_kept & (((a != 0) & (a != 1)) | ((b != 0) & (b != 1)))
    return both, in_second, in_first, kept, others
