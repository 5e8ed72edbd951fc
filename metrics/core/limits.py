"""The limits on arguments that size a table, which would otherwise fail late or take all memory."""

import os

from ...common.arguments import check_int

_MOST_BYTES = 1 << 35


def cells_that_fit(bytes_per_cell: int) -> int:
    """In 32 GiB, or in this host's memory if that is less: ``compute`` brings every table there."""
    try:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        memory = 0
    return (memory if 0 < memory < _MOST_BYTES else _MOST_BYTES) // bytes_per_cell


def check_size(name: str, value: object, minimum: int, limit: int, instead: str) -> int:
    if (size := check_int(name, value, minimum)) > limit:
        raise ValueError(
            f"{name} must be at most {limit:,}, got {size:,}, which takes too much memory. {instead}."
        )
    return size
