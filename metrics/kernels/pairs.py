"""Two int32 as one int64 that sorts as the pair does. ``flips`` are the bits to invert in a negative one."""

from typing import Any

import numpy as np

from .loading import kernel


def packed(high: Any, low: Any, flips: tuple[int, int]) -> Any:
    """Takes int64 numbers or arrays. The low half counts as unsigned."""
    return (high ^ (high >> 63 & flips[0])) << 32 | (low ^ (low >> 63 & flips[1])) + 2**31


def unpacked(pair: Any, flips: tuple[int, int]) -> tuple[Any, Any]:
    high, low = pair >> 32, (pair & 2**32 - 1) - 2**31
    return high ^ (high >> 63 & flips[0]), low ^ (low >> 63 & flips[1])


@kernel
def pack(highs: np.ndarray, lows: np.ndarray, flips: tuple[int, int], pairs: np.ndarray) -> None:
    for index in range(len(pairs)):
        pairs[index] = packed(np.int64(highs[index]), np.int64(lows[index]), flips)


@kernel
def unpack(pairs: np.ndarray, flips: tuple[int, int], highs: np.ndarray, lows: np.ndarray) -> None:
    for index in range(len(pairs)):
        highs[index], lows[index] = unpacked(pairs[index], flips)
