"""What a formula gets in place of counts and samples, if the samples have weights."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from ...common.nested import map_leaves
from .limbs import Limbs, as_fractions, as_integers

# Python's integers take much more room than limbs do.
_CELLS_AT_A_TIME = 1 << 16


class _RoundedForTorch:
    """torch's functions get `rounded` in its place."""

    rounded: Any

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_leaves(
            lambda x: x.rounded if isinstance(x, _RoundedForTorch) else x, (args, kwargs)
        )
        return func(*args, **(kwargs or {}))


class WeightedCount(_RoundedForTorch, Fraction):
    """A count that no int64 holds. Like an int, and unlike other fractions, it can divide a tensor."""

    rounded = property(float)


class WeightedCounts(_RoundedForTorch, torch.Tensor):  # pyright: ignore[reportIncompatibleMethodOverride]
    """A float64 table of counts that are not all whole. `tolist`, `sum` and `diagonal` do not round."""

    _cells: np.ndarray
    _limbs: Limbs

    @staticmethod
    def of(shape: Sequence[int], cells: np.ndarray, limbs: Limbs) -> "WeightedCounts":
        rounded = np.zeros(math.prod(shape))
        for part, integers, scale in _in_parts(cells, limbs):
            rounded[part] = integers / scale
        plain = torch.from_numpy(rounded.reshape(shape))
        counts = plain.as_subclass(WeightedCounts)
        counts.rounded, counts._cells, counts._limbs = plain, cells, limbs
        return counts

    def tolist(self) -> Any:
        fractions = np.array(as_fractions(self._limbs, len(self._cells)), object)
        return self._spread(fractions).tolist()

    def sum(self, dim: Any = None, keepdim: bool = False, **options: Any) -> torch.Tensor:  # pyright: ignore[reportIncompatibleMethodOverride]
        total = self._limb_by_limb(lambda table: np.asarray(table.sum(dim, keepdims=keepdim)))
        return total.to(**options) if options else total

    def diagonal(self, offset: int = 0, dim1: int = 0, dim2: int = 1) -> torch.Tensor:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self._limb_by_limb(lambda table: table.diagonal(offset, dim1, dim2))

    def _limb_by_limb(self, operation: Callable[[np.ndarray], np.ndarray]) -> "WeightedCounts":
        shape = operation(np.broadcast_to(False, self.shape)).shape
        limbs = {place: operation(self._spread(limb)).flatten() for place, limb in self._limbs.items()}
        return WeightedCounts.of(shape, np.arange(math.prod(shape)), limbs)

    def _spread(self, values: np.ndarray) -> np.ndarray:
        table = np.zeros(self.shape, values.dtype)
        table.flat[self._cells] = values
        return table


class WeightedSamples(tuple[torch.Tensor, ...]):
    """The columns of `Samples`. `weights_of` gives the weights of their rows."""

    weights: np.ndarray


def as_count(total: Any) -> int | WeightedCount:
    return int(total) if total.denominator == 1 and abs(total) < 2**63 else WeightedCount(total)


def as_counts(shape: Sequence[int], cells: np.ndarray, limbs: Limbs) -> torch.Tensor:
    """A table with those numbers in those cells. Whole ones give what repeated samples would."""
    table = np.zeros(math.prod(shape), np.int64)
    if limbs.keys() <= {0}:
        table[cells] = limbs.get(0, 0)
    else:
        for part, integers, scale in _in_parts(cells, limbs):
            if (integers % scale).any() or abs(integers).sum() >= scale << 62:
                return WeightedCounts.of(shape, cells, limbs)
            table[part] = integers // scale
    return torch.from_numpy(table.reshape(shape))


def weights_of(samples: tuple[torch.Tensor, ...]) -> np.ndarray | None:
    """A float64 above 0 for each row, or None if they have no weights."""
    return samples.weights if isinstance(samples, WeightedSamples) else None


def in_whole_numbers(numbers: Any) -> tuple[np.ndarray, int]:
    """Weights or weighted counts as Python's integers, and the power of two by which they are too large."""
    array = np.asarray(numbers, None if isinstance(numbers, np.ndarray) else object)
    ratios = [each.as_integer_ratio() for each in array.flatten().tolist()]
    scale = max((denominator for _, denominator in ratios), default=1)
    integers = np.array([numerator * (scale // denominator) for numerator, denominator in ratios], object)
    return integers.reshape(array.shape), scale


def _in_parts(cells: np.ndarray, limbs: Limbs) -> Any:
    for start in range(0, len(cells), _CELLS_AT_A_TIME):
        part = slice(start, start + _CELLS_AT_A_TIME)
        yield cells[part], *as_integers({at: limb[part] for at, limb in limbs.items()}, len(cells[part]))
