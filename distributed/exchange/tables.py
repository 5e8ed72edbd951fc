"""Sums of named int64 tables over ranks, some of which may have no tables at all.

Small tables ride in the frame. Large ones are all-reduced, so that memory does not grow with the world.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import MismatchError, table_by_rank
from .wire import Bytes

Tables = dict[str, np.ndarray]
_Shapes = dict[str, tuple[int, ...]]
_PART_LENGTHS_BYTES = 32


class Offer(NamedTuple):
    """What one rank brings."""

    tables: Tables
    facts: Mapping[str, str]
    shapes: _Shapes
    header: bytes

    @staticmethod
    def of(tables: Tables, facts: Mapping[str, str]) -> "Offer":
        shapes = {name: table.shape for name, table in tables.items()}
        return Offer(tables, facts, shapes, json.dumps([facts, shapes], separators=(",", ":")).encode())

    def parts(self, room: int) -> list[Bytes]:
        """The header, and the tables too if both fit in that many bytes."""
        needed = _PART_LENGTHS_BYTES + len(self.header) + sum(table.nbytes for table in self.tables.values())
        return [self.header, _flatten(self.tables, self.shapes).tobytes() if needed <= room else b""]


def add_offers(
    tag: str, own: Offer, by_rank: Sequence[Sequence[Bytes]], all_reduce: Callable[[np.ndarray], np.ndarray]
) -> tuple[Tables, Mapping[str, str]]:
    """Returns the sums and the facts, from what `Offer.parts` gave on each rank."""
    headers = [bytes(header) for header, _ in by_rank]
    if any(header != own.header for header in headers):
        facts, shapes = _agree(tag, headers)
        return _unflatten(all_reduce(_flatten(own.tables, shapes)), shapes), facts
    if all(len(data) for _, data in by_rank):
        rows = np.frombuffer(b"".join([data for _, data in by_rank]), np.int64).reshape(len(by_rank), -1)
        return _unflatten(rows.sum(axis=0), own.shapes), own.facts
    return _unflatten(all_reduce(_flatten(own.tables, own.shapes)), own.shapes), own.facts


def _agree(tag: str, headers: list[bytes]) -> tuple[dict[str, str], _Shapes]:
    """The facts and shapes of all ranks, of which each may know only some."""
    parsed = {header: json.loads(header) for header in dict.fromkeys(headers)}
    facts: dict[str, Any] = {}
    shapes: dict[str, Any] = {}
    for part, (agreed, wording) in enumerate([(facts, "{}"), (shapes, "shape {}")]):
        for name, claim in (item for claims in parsed.values() for item in claims[part].items()):
            if agreed.setdefault(name, claim) != claim:
                by_rank = enumerate(parsed[header][part] for header in headers)
                seen = {rank: wording.format(claims[name]) for rank, claims in by_rank if name in claims}
                raise MismatchError(f"The ranks disagree about {name}, in {tag}:{table_by_rank(seen)}")
    return facts, {name: tuple(shape) for name, shape in shapes.items()}


def _flatten(tables: Tables, shapes: _Shapes) -> np.ndarray:
    parts = [tables[name] if name in tables else np.zeros(shape, np.int64) for name, shape in shapes.items()]
    return np.concatenate(parts, axis=None, dtype=np.int64) if parts else np.zeros(0, np.int64)


def _unflatten(flat: np.ndarray, shapes: _Shapes) -> Tables:
    tables, start = {}, 0
    for name, shape in shapes.items():
        end = start + math.prod(shape)
        tables[name] = flat[start:end].reshape(shape)
        start = end
    return tables
