"""What a wrapper reads of each sample: its weight, or its key."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch

from ....common.columns import Column
from ....common.results import Key
from ...core.arguments import as_text
from ...core.tensors import as_batch, describe


class Role(Enum):
    """The values are format."""

    WEIGHT = "weight"
    SLICE = "slice"
    CLUSTER = "cluster"
    SAMPLE = "sample"


@dataclass(frozen=True, eq=False)
class Use:
    """A wrapper's column, and what it is for. Samples have none: they are numbered as they come.

    Attributes:
        only: If given, samples with any other key are left out, whatever they hold.
        arrange: Makes a tuple of the output. Its last entry is the column, and the metric gets the others.
    """

    role: Role
    name: str
    column: Column | None = None
    only: tuple[Key, ...] | None = None
    arrange: Callable[[Any], tuple[Any, ...]] | None = None

    def __str__(self) -> str:
        text = None if self.column is None else as_text(self.column)
        return self.role.value if text is None else f"{self.role.value} {text}"


def as_column(values: Any, name: str) -> torch.Tensor:
    column = as_batch(plain_column(values), name)
    if column.ndim > 1 and column.shape[1:].numel() != 1:
        raise ValueError(f"{name} must have one value for each sample, got {describe(column)}")
    return column if column.ndim == 1 else column.flatten()


class Codes(dict[str, int]):
    """An int64 for each string. It is a digest, so that all ranks give the same one without being asked."""

    def __missing__(self, key: Any) -> int:
        if not isinstance(key, str):
            raise TypeError(f"Keys must be all strings or all ints, got {describe(key)} among strings")
        digest = hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=8).digest()
        code = self[str.__str__(key)] = int.from_bytes(digest, "little", signed=True)
        return code

    def read(self, values: Any, name: str) -> tuple[torch.Tensor, str]:
        """A column of keys as whole numbers, and in words what they were."""
        values = plain_column(values)
        if isinstance(values, list | tuple) and values and isinstance(values[0], str):
            return torch.from_numpy(
                np.fromiter(map(self.__getitem__, values), np.int64, len(values))
            ), "strings"
        if isinstance(values, list | tuple) and any(isinstance(each, str | None) for each in values):
            raise TypeError(f"{name} must have strings, ints or bools, and only one of these: {values!r:.80}")
        column = as_column(values, name)
        if (column.is_floating_point() or column.is_complex()) and len(column):
            raise TypeError(
                f"{name} must have strings, ints or bools, got {column.dtype}. Round or bin them."
            )
        if column.dtype == torch.uint64 and (column.view(torch.int64) < 0).any():
            raise ValueError(f"{name} has ints that no int64 holds. Give them as strings.")
        return column, "bools" if column.dtype == torch.bool else "ints"

    def are_among(self, codes: np.ndarray, keys: tuple[Key, ...]) -> np.ndarray:
        return np.isin(
            codes, np.array([self[key] if isinstance(key, str) else key for key in keys], np.int64)
        )

    def labels(self, kind: str) -> dict[int, Key]:
        """What the codes of that kind of keys stand for."""
        if kind == "strings":
            return {code: key for key, code in self.items()}
        return {0: False, 1: True} if kind == "bools" else {}


def plain_column(values: Any) -> Any:
    """Arrays of strings and pandas' columns become lists and arrays of numbers."""
    if isinstance(values, torch.Tensor | list) or not hasattr(values, "__array__"):
        return values
    array = np.asarray(values)
    return array.tolist() if array.dtype.kind in "OUT" else array
