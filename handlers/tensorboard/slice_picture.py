"""Draws a number for each slice as a dot, with a line for its interval."""

import math
from collections.abc import Callable
from typing import Any

from ...common.nested import Keys
from ...common.results import Interval
from ..engine.results import value_of
from ..engine.slice_table import SliceTable
from ..engine.text import label, rounded
from .pictures import BLUE, FONT_SIZE, GRID, INK, LINE, MARGIN, PLOT, Canvas, width_of

_MOST_ROWS = 24
_LONGEST_LABEL = 24
_ROW = FONT_SIZE + 14
_DOT = 8
_GAP = 2 * MARGIN


def slice_picture(table: SliceTable, column: Keys) -> Canvas:
    """Each row has the slice's key, its number of samples, its dot and its numbers."""
    before, gap, after = table.select(column, _MOST_ROWS)
    results = {row: table.columns[column].get(row, math.nan) for row in (*before, *after)}
    names = {row: label(row, _LONGEST_LABEL) for row in results}
    counts = {row: "" if table.num_samples[row] is None else f"{table.num_samples[row]:,}" for row in results}
    texts = {row: _spelled(result) for row, result in results.items()}

    counts_end = MARGIN + max(map(width_of, ["slice", *names.values()])) + _GAP
    counts_end += max(map(width_of, ["samples", *counts.values()]))
    left, right = counts_end + _GAP, counts_end + _GAP + PLOT
    top = MARGIN + _ROW
    bottom = top + _ROW * (len(results) + bool(gap))
    canvas = Canvas(right + _GAP + max(map(width_of, texts.values())) + _GAP, bottom + _ROW + MARGIN)
    canvas.text((MARGIN, top - _ROW / 2), "slice", "lm")
    canvas.text((counts_end, top - _ROW / 2), "samples", "rm")

    ticks = _ticks([each for result in results.values() for each in _points(result) if math.isfinite(each)])

    def x_of(value: float) -> float:
        share = (value - ticks[0]) / (ticks[-1] - ticks[0])
        return left + min(max(share, 0), 1) * PLOT

    _draw_axis(canvas, ticks, x_of, top, bottom)
    for index, row in enumerate(results):
        y = top + _ROW * (index + 0.5 + (index >= len(before)))
        canvas.text((MARGIN, y), names[row], "lm")
        canvas.text((counts_end, y), counts[row], "rm")
        canvas.text((right + _GAP, y), texts[row], "lm")
        _draw_result(canvas, results[row], x_of, y)
    if gap:
        canvas.text((MARGIN, top + _ROW * (len(before) + 0.5)), f"... {gap}", "lm")
    return canvas


def _points(result: Any) -> list[float]:
    parts = (result.value, result.low, result.high) if isinstance(result, Interval) else (result,)
    return [float(each) for each in parts]


def _spelled(result: Any) -> str:
    if math.isnan(value_of(result)):
        return "no result"
    value, *bounds = map(rounded, _points(result))
    return f"{value}  [{', '.join(bounds)}]" if bounds else value


def _ticks(values: list[float]) -> list[float]:
    """Round numbers at equal distances, of which the first and the last enclose the values."""
    low, high = (min(max(each, -1e300), 1e300) for each in (min(values or [0]), max(values or [1])))
    least_step = max((high - low) / 4, abs(low) / 1000, abs(high) / 1000, 1e-300) if low or high else 1.0
    unit = 10.0 ** math.floor(math.log10(least_step))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= least_step)
    first, last = math.floor(low / step), math.ceil(high / step)
    return [step * index for index in range(first - (first == last), last + (first == last) + 1)]


def _draw_axis(
    canvas: Canvas, ticks: list[float], x_of: Callable[[float], float], top: int, bottom: int
) -> None:
    texts = [f"{tick:.6g}" for tick in ticks]
    every = math.ceil((max(map(width_of, texts)) + MARGIN) * (len(ticks) - 1) / PLOT)
    for index, (tick, text) in enumerate(zip(ticks, texts, strict=True)):
        canvas.draw.line([(x_of(tick), top), (x_of(tick), bottom)], GRID, LINE)
        if index % every == 0:
            canvas.text((x_of(tick), bottom + 8), text, "ma")
    canvas.draw.line([(x_of(ticks[0]), bottom), (x_of(ticks[-1]), bottom)], INK, LINE)


def _draw_result(canvas: Canvas, result: Any, x_of: Callable[[float], float], y: float) -> None:
    value, *bounds = _points(result)
    if bounds and not any(map(math.isnan, bounds)):
        canvas.draw.line([(x_of(each), y) for each in bounds], BLUE, LINE + 1)
        for bound in filter(math.isfinite, bounds):
            canvas.draw.line([(x_of(bound), y - _DOT), (x_of(bound), y + _DOT)], BLUE, LINE)
    if math.isfinite(value):
        canvas.draw.ellipse((x_of(value) - _DOT, y - _DOT, x_of(value) + _DOT, y + _DOT), BLUE)
