"""Counts into tables."""

import numpy as np

from .loading import kernel


@kernel
def count_cells(table: np.ndarray, cells: np.ndarray, where: np.ndarray) -> bool:
    """Adds 1 to each cell that counts, and all do if ``where`` is empty. Stops at one outside the table."""
    takes_all = len(where) == 0
    for entry in range(len(cells)):
        # A product in place of a branch, which an irregular mask would mislead.
        one = np.int64(takes_all or where[entry] != 0)
        cell = np.uint64(cells[entry] * one)
        if cell >= np.uint64(len(table)):
            return False
        table[cell] += one
    return True
