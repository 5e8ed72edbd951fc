"""The columns' names and types, which must not depend on who held which batch."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .rows import INDEX, Rows

_LONGEST_INT_IN_A_FLOAT = 2**53


class ColumnType(NamedTuple):
    """Of one sample's value.

    Attributes:
        dtype: NumPy's name for it, which for strings is "object".
        has_long_ints: Some value would be rounded as a float.
    """

    dtype: str
    shape: tuple[int, ...] = ()
    has_long_ints: bool = False

    def __str__(self) -> str:
        kind = "strings" if self.dtype == "object" else self.dtype
        return f"{kind} of shape {self.shape}" if self.shape else kind


Schema = dict[str, ColumnType]


def schema_of(rows: Rows) -> Schema:
    return {
        name: ColumnType(values.dtype.name, values.shape[1:], has_long_ints(values))
        for name, values in rows.columns.items()
    }


def without_rows(names: Iterable[str]) -> Schema:
    return {name: ColumnType("int64" if name == INDEX else "float64") for name in (INDEX, *names)}


def common_schema(first: Schema, second: Schema) -> Schema:
    """One that holds the rows of both. An empty one stands for no rows."""
    if not (first and second):
        return first or second
    if first.keys() != second.keys():
        raise ValueError(
            f"Predictions got the columns {list(first)} for some samples, and {list(second)} for others. "
            "A column that is a dict needs the same keys in every batch."
        )
    return {name: _common_type(name, first[name], second[name]) for name in first}


def conformed(rows: Rows, schema: Schema) -> Rows:
    return Rows({name: rows.columns[name].astype(kind.dtype, copy=False) for name, kind in schema.items()})


def no_rows(schema: Schema) -> Rows:
    return Rows({name: np.empty((0, *kind.shape), kind.dtype) for name, kind in schema.items()})


def has_long_ints(values: np.ndarray) -> bool:
    if values.dtype.kind not in "iu":
        return False
    return max(int(values.max(initial=0)), -int(values.min(initial=0))) > _LONGEST_INT_IN_A_FLOAT


def _common_type(name: str, first: ColumnType, second: ColumnType) -> ColumnType:
    dtypes, needs_ints = {first.dtype, second.dtype}, first.has_long_ints or second.has_long_ints
    if first.shape != second.shape:
        cure = "Pad the values to one shape, or make a string of each."
    elif len(dtypes) == 1:
        return first._replace(has_long_ints=needs_ints)
    elif all(np.can_cast(each, np.int64) for each in dtypes):
        return ColumnType("int64", first.shape, needs_ints)
    elif "object" not in dtypes and not needs_ints:
        return ColumnType("float64", first.shape)
    else:
        cure = "No type holds both exactly, so convert them to one."
    raise ValueError(
        f"Predictions' column {name!r} has {first} for some samples, and {second} for others. {cure}"
    )
