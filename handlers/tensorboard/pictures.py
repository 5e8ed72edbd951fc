"""Draws confusion matrices and curves, with Pillow alone."""

import io
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

WHITE, INK, GRID, BLUE = (255, 255, 255), (33, 33, 33), (222, 222, 222), (8, 81, 156)
PLOT = 480
MARGIN = 16
# TensorBoard shrinks a picture by dropping pixels, so smaller letters and thinner lines fall apart.
FONT_SIZE = 30
LINE = 3
_MOST_LABELS = 24
_MOST_CLASSES_WITH_NUMBERS = 16
_LONGEST_LABEL = 20


class Canvas:
    def __init__(self, width: int, height: int) -> None:
        self.image = Image.new("RGB", (width, height), WHITE)
        self.draw = ImageDraw.Draw(self.image)

    def text(
        self, at: tuple[float, float], text: str, anchor: str, size: int = FONT_SIZE, light: bool = False
    ) -> None:
        self.draw.text(at, text, WHITE if light else INK, _font(size, text.isascii()), anchor)

    def png(self) -> bytes:
        buffer = io.BytesIO()
        self.image.save(buffer, "PNG")
        return buffer.getvalue()


class Picture(Canvas):
    """A square plot with room for the labels of its axes. Positions in it run from 0 to 1, upwards."""

    def __init__(self, x_title: str, y_title: str, label_width: int, label_height: int) -> None:
        title = 2 * FONT_SIZE + MARGIN
        self.left, self.top = title + label_width, FONT_SIZE
        self.right, self.bottom = self.left + PLOT, self.top + PLOT
        super().__init__(self.right + 2 * MARGIN, self.bottom + label_height + title)
        self.text((self.left + PLOT / 2, self.image.height - MARGIN), x_title, "ms")
        self.upright_text((MARGIN + FONT_SIZE / 2, self.top + (PLOT - width_of(y_title)) / 2), y_title)

    def at(self, x: float, y: float) -> tuple[float, float]:
        return self.left + x * PLOT, self.bottom - y * PLOT

    def upright_text(self, top: tuple[float, float], text: str, size: int = FONT_SIZE) -> None:
        mask = Image.new("L", (width_of(text, size) + 2, 2 * size))
        ImageDraw.Draw(mask).text((1, size), text, 255, _font(size, text.isascii()), "lm")
        self.image.paste(INK, (round(top[0]) - size, round(top[1])), mask.rotate(90, expand=True))

    def frame(self) -> None:
        self.draw.rectangle(
            (self.left - LINE, self.top - LINE, self.right + 2, self.bottom + 2), outline=INK, width=LINE
        )


def confusion_matrix(table: np.ndarray, labels: Sequence[str]) -> Picture:
    """Rows are true classes. A cell's shade is its share of the row, so that rare classes show too."""
    count = len(table)
    shown = {index: _shorten(labels[index]) for index in range(0, count, math.ceil(count / _MOST_LABELS))}
    size = min(FONT_SIZE, PLOT // len(shown) - 4)
    widest = max(width_of(label, size) for label in shown.values())
    fits_across = widest < PLOT / len(shown) - 4
    picture = Picture("Predicted", "True", widest, size if fits_across else widest)

    shares = _shares_of_rows(table)
    colours = np.add(WHITE, _pooled(shares)[..., None] * np.subtract(BLUE, WHITE)).astype(np.uint8)
    cells = Image.fromarray(colours).resize((PLOT, PLOT), Image.Resampling.NEAREST)
    picture.image.paste(cells, (picture.left, picture.top))
    picture.frame()

    for index, label in shown.items():
        x, y = picture.at((index + 0.5) / count, 1 - (index + 0.5) / count)
        picture.text((picture.left - 10, y), label, "rm", size)
        if fits_across:
            picture.text((x, picture.bottom + 8), label, "ma", size)
        else:
            picture.upright_text((x, picture.bottom + 8), label, size)
    if count <= _MOST_CLASSES_WITH_NUMBERS:
        _write_numbers(picture, table, shares)
    return picture


def roc_curve(fpr: np.ndarray, tpr: np.ndarray) -> Picture:
    picture = _unit_square("False positive rate", "True positive rate")
    picture.draw.line([picture.at(0, 0), picture.at(1, 1)], GRID, LINE)
    return _with_line(picture, fpr, tpr)


def precision_recall_curve(precision: np.ndarray, recall: np.ndarray) -> Picture:
    # Steps, whose area is the average precision. Straight lines between the points would overstate it.
    x, y = np.repeat(recall, 2)[1:], np.repeat(precision, 2)[:-1]
    return _with_line(_unit_square("Recall", "Precision"), x, y)


def _shares_of_rows(table: np.ndarray) -> np.ndarray:
    sizes = np.abs(np.nan_to_num(table.astype(np.float64), posinf=0, neginf=0))
    totals = sizes.sum(axis=1, keepdims=True)
    return sizes / np.where(totals > 0, totals, 1)


def _pooled(shares: np.ndarray) -> np.ndarray:
    """With more classes than pixels, a pixel shows the largest of its cells."""
    starts = np.arange(0, len(shares), math.ceil(len(shares) / PLOT))
    return np.maximum.reduceat(np.maximum.reduceat(shares, starts, axis=0), starts, axis=1)


def _write_numbers(picture: Picture, table: np.ndarray, shares: np.ndarray) -> None:
    count, is_whole = len(table), bool((table == np.round(table.astype(np.float64))).all())
    texts = {cell: f"{value:.0f}" if is_whole else f"{value:.2f}" for cell, value in np.ndenumerate(table)}
    widest = width_of(max(texts.values(), key=len))
    size = max(1, min(FONT_SIZE, int(FONT_SIZE * 0.85 * PLOT / count / widest)))
    for (row, column), text in texts.items():
        centre = picture.at((column + 0.5) / count, 1 - (row + 0.5) / count)
        picture.text(centre, text, "mm", size, light=bool(shares[row, column] > 0.6))


def _unit_square(x_title: str, y_title: str) -> Picture:
    picture = Picture(x_title, y_title, width_of("0.0"), FONT_SIZE)
    for tick in (0.0, 0.2, 0.4, 0.6, 0.8, 1.0):
        picture.draw.line([picture.at(tick, 0), picture.at(tick, 1)], GRID, LINE)
        picture.draw.line([picture.at(0, tick), picture.at(1, tick)], GRID, LINE)
        x, y = picture.at(tick, tick)
        picture.text((x, picture.bottom + 8), f"{tick:.1f}", "ma")
        picture.text((picture.left - 10, y), f"{tick:.1f}", "rm")
    picture.frame()
    return picture


def _with_line(picture: Picture, x: np.ndarray, y: np.ndarray) -> Picture:
    pixels = np.round(np.stack([x, y], axis=1).clip(0, 1) * PLOT)
    pixels = pixels[np.isfinite(pixels).all(axis=1)]
    if len(pixels) < 2:
        picture.text(picture.at(0.5, 0.5), "undefined", "mm")
        return picture
    # Of a million points, all but a few fall on the same pixel as the one before.
    moves = np.diff(pixels, axis=0, prepend=-1).any(axis=1)
    points = [picture.at(*point) for point in (pixels[moves] / PLOT).tolist()]
    picture.draw.line(points, BLUE, width=2 * LINE, joint="curve")
    return picture


def _shorten(label: str) -> str:
    label = " ".join(label.split())
    return label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 3]}..."


def width_of(text: str, size: int = FONT_SIZE) -> int:
    return math.ceil(_font(size, text.isascii()).getlength(text))


@cache
def _font(size: int, is_for_ascii: bool) -> Any:
    """Pillow's own font is always there, but has little besides ASCII."""
    for name in () if is_for_ascii else ("DejaVuSans.ttf", "Arial.ttf", "arial.ttf"):
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)
