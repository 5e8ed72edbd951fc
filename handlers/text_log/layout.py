"""Results as text: numbers on one line, and all else in small tables below it."""

import math
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ...common.nested import Keys, leaves
from ...common.results import Interval, Slices
from ..engine.outputs import is_number
from ..engine.results import entries_of
from ..engine.slice_table import SliceTable
from ..engine.text import label, rounded

_MOST_ON_THE_LINE = 10
_MOST_ROWS = 20
_MOST_COLUMNS = 6
_MOST_ENTRIES = 10
_LONGEST_NAME = 40
_LONGEST_TEXT = 80


def lay_out(
    title: str, results: Mapping[str, Any], before: Sequence[str] = (), after: Sequence[str] = ()
) -> list[str]:
    """``before`` and ``after`` stand on the first line, around the results that are numbers."""
    numbers, others, tables = [], [], []
    for keys, result in leaves(dict(results), is_leaf=_is_one_result):
        if isinstance(result, Slices):
            tables += _slice_lines(keys, result)
        elif is_number(result) and len(numbers) < _MOST_ON_THE_LINE:
            numbers.append(f"{_name(keys)} {rounded(result)}")
        elif _has_intervals(result) and (entries := entries_of(result, _MOST_ENTRIES)):
            others += [[_name((*keys, index)), _spelled(each)] for index, each in enumerate(entries)]
        elif result is not None:
            others.append([_name(keys), _spelled(result)])
    rows = list(_aligned(others[:_MOST_ROWS]))
    if len(others) > _MOST_ROWS:
        rows.append(f"  ... {len(others) - _MOST_ROWS:,} more")
    return [f"{title}: {', '.join([*before, *numbers, *after])}".rstrip(), *rows, *tables]


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def _is_one_result(value: Any) -> bool:
    return isinstance(value, Slices) or not isinstance(value, Mapping)


def _has_intervals(result: Any) -> bool:
    return any(isinstance(each, Interval) for each in (result if isinstance(result, list) else [result]))


def _slice_lines(keys: Keys, slices: Slices) -> list[str]:
    table = SliceTable(slices, longest_vector=_MOST_COLUMNS)
    if not (columns := list(table.columns)[:_MOST_COLUMNS]):
        return [f"  {_name(keys)}  no slices"]
    before, gap, after = table.select(columns[0], _MOST_ROWS)
    rows = [[f"{_name(keys)} by slice", "samples", *(_name(column or ["value"]) for column in columns)]]
    for row in (*before, *after):
        count = table.num_samples[row]
        cells = (_spelled(table.columns[column].get(row, math.nan)) for column in columns)
        rows.append([f"  {_name(row)}", "" if count is None else str(count), *cells])
    lines = list(_aligned(rows, to_the_right=1))
    if gap:
        lines.insert(1 + len(before), f"    ... {gap}")
    if len(table.columns) > len(columns):
        lines[0] += f"  ... {len(table.columns) - len(columns):,} more"
    return lines


def _spelled(result: Any) -> str:
    if is_number(result):
        return rounded(result)
    if isinstance(result, Interval) and is_number(result.value):
        return f"{rounded(result.value)} [{rounded(result.low)}, {rounded(result.high)}]"
    if isinstance(result, Interval):
        return f"{_spelled(result.value)}, with intervals"
    if isinstance(result, str):
        return label([result], _LONGEST_TEXT)
    if isinstance(result, torch.Tensor | np.ndarray):
        if result.ndim > 1 and math.prod(result.shape) > _MOST_ENTRIES:
            return f"{' x '.join(map(str, result.shape))} values"
        if result.ndim == 0:
            return _spelled(result.item())
    elif not isinstance(result, list | tuple) or hasattr(result, "thresholds"):
        return f"({type(result).__name__})"
    entries = [_spelled(each) for each in result[:_MOST_ENTRIES]]
    rest = [f"... {len(result) - len(entries):,} more"] * (len(result) > len(entries))
    return label([f"[{', '.join([*entries, *rest])}]"], 2 * _LONGEST_TEXT)


def _name(keys: Sequence[Any]) -> str:
    return label(keys, _LONGEST_NAME)


def _aligned(rows: list[list[str]], to_the_right: int | None = None) -> Iterator[str]:
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = []
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - _width(cell))
            cells.append(padding + cell if index == to_the_right else cell + padding)
        yield f"  {'  '.join(cells)}".rstrip()


def _width(text: str) -> int:
    """In a terminal's cells, of which a Chinese character takes two and an accent none."""
    spacing = (each for each in text if not unicodedata.combining(each))
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in spacing)
