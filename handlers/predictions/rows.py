"""Rows of the table, held by column."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

INDEX = "index"

# What Python needs for a string or an array, beside its contents.
_OBJECT_BYTES = 100


@dataclass(frozen=True)
class Rows:
    """Equally long arrays by name, of which one is `INDEX`. Strings are in arrays of objects."""

    columns: dict[str, np.ndarray]

    @staticmethod
    def joined(parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        names = parts[0].columns
        return Rows({name: np.concatenate([part.columns[name] for part in parts]) for name in names})

    @staticmethod
    def unpacked(packed: dict[str, Any]) -> "Rows":
        return Rows(
            {
                name: np.array(json.loads(values), object) if isinstance(values, bytes) else values
                for name, values in packed.items()
            }
        )

    def packed(self) -> dict[str, Any]:
        """As the wire carries them."""
        return {
            name: json.dumps(values.tolist()).encode() if is_text(values) else values
            for name, values in self.columns.items()
        }

    @property
    def index(self) -> np.ndarray:
        return self.columns[INDEX]

    def sorted(self) -> "Rows":
        return self[np.argsort(self.index, kind="stable")]

    def bytes_held(self) -> int:
        texts = (values for values in self.columns.values() if is_text(values))
        in_strings = sum(sum(map(len, values)) + _OBJECT_BYTES * len(values) for values in texts)
        return in_strings + sum(_OBJECT_BYTES + values.nbytes for values in self.columns.values())

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, which: slice | np.ndarray) -> "Rows":
        return Rows({name: values[which] for name, values in self.columns.items()})


def is_text(values: np.ndarray) -> bool:
    return values.dtype == object


def in_blocks(parts: Iterable[Rows], block_bytes: int) -> Iterator[Rows]:
    """The same rows, in blocks of about that size. None is empty."""
    held, held_bytes = [], 0
    for part in filter(len, parts):
        length = max(1, len(part) * block_bytes // part.bytes_held())
        for start in range(0, len(part), length):
            held.append(part[start : start + length])
            held_bytes += held[-1].bytes_held()
            if 2 * held_bytes >= block_bytes:
                yield Rows.joined(held)
                held, held_bytes = [], 0
    if held:
        yield Rows.joined(held)
