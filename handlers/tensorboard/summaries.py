"""Turns results into TensorBoard's summary values, going by their shape."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from tensorboardX import summary

from ...common.nested import leaves
from ...common.results import Interval, Slices
from ...distributed.backends.torch.dtensors import is_distributed_tensor, is_dtensor, without_communication
from ..engine.outputs import is_number
from ..engine.results import value_of
from ..engine.slice_table import SliceTable, is_nan
from . import pictures
from .slice_picture import slice_picture

_Value: Any = vars(summary)["Summary"].Value
_MOST_CHARTS = 100
_CURVES = {
    ("fpr", "tpr", "thresholds"): pictures.roc_curve,
    ("precision", "recall", "thresholds"): pictures.precision_recall_curve,
}


class Summariser:
    def __init__(self, class_names: Sequence[str] | None) -> None:
        self._class_names = class_names
        self._warned_of: set[str] = set()
        self._sliced_tag: str | None = None
        self._pictures_in_slices = 0

    def values(self, tag: str, result: Any) -> Iterator[Any]:
        if is_dtensor(result) and (known := without_communication(result)) is not None:
            yield from self.values(tag, known)
        elif is_distributed_tensor(result):
            # Reading it would wait for ranks that never come here.
            problem = "rank 0 holds only a part of this DTensor, and logs alone"
            self.leave_out(tag, f"{problem}. Call its full_tensor() on every rank, such as in the step.")
        elif is_number(result):
            # Not summary.scalar: it rewrites tags, so that two classes could end up with the same one.
            number = result.item() if isinstance(result, torch.Tensor) else result
            yield _Value(tag=tag, simple_value=float(number))
        elif isinstance(result, str):
            yield from summary.text(tag, _verbatim(result)).value
        elif isinstance(result, Interval):
            yield from self.values(tag, result.value)
            yield from self.values(tag, {"low": result.low, "high": result.high})
        elif isinstance(result, Slices):
            yield from self._of_slices(tag, result)
        elif isinstance(result, Mapping):
            for key, part in result.items():
                yield from self.values(f"{tag}/{key}", part)
        elif isinstance(result, tuple) and (fields := getattr(result, "_fields", None)):
            if draw := _CURVES.get(fields):
                yield from self._picture(tag, draw, _array(result[0]), _array(result[1]))
            else:
                yield from self.values(tag, dict(zip(fields, result, strict=True)))
        elif isinstance(result, torch.Tensor | np.ndarray):
            yield from self._of_array(tag, _array(result))
        elif isinstance(result, list | tuple) and all(map(_is_plain_number, result)):
            yield from self._of_array(tag, np.array([float(number) for number in result]))
        elif isinstance(result, list | tuple) and len(result) <= _MOST_CHARTS:
            yield from self.values(tag, dict(enumerate(result)))
        elif result is not None:
            self.leave_out(tag, f"it cannot show a {type(result).__name__}")

    def leave_out(self, tag: str, reason: str) -> None:
        # What one slice cannot show, none can.
        tag = self._sliced_tag or tag
        if tag not in self._warned_of:
            self._warned_of.add(tag)
            warnings.warn(f"TensorBoard leaves out {tag}: {reason}", stacklevel=1)

    def _of_slices(self, tag: str, slices: Slices) -> list[Any]:
        """Slices within slices are rows of the outermost one's pictures."""
        # A tag that is a picture at some steps must not be a chart at others.
        has_charts = all(is_number(value_of(each)) for each in slices.values())
        parts = {key: each for key, each in slices.items() if has_charts or not is_nan(each)}
        if (outer := self._sliced_tag) is None:
            self._sliced_tag, self._pictures_in_slices = tag, 0
        try:
            values = list(self.values(tag, parts))
        finally:
            self._sliced_tag = outer
        return values if outer else [*values, *self._pictures_of(tag, slices)]

    def _picture(self, tag: str, draw: Callable[..., pictures.Canvas], *arguments: Any) -> Iterator[Any]:
        """Drawing is slow, all ranks wait for it, and there may be thousands of slices."""
        self._pictures_in_slices += 1
        if self._sliced_tag is None or self._pictures_in_slices <= _MOST_CHARTS:
            yield _image(tag, draw(*arguments))
        else:
            self.leave_out(
                tag,
                f"its slices have more than {_MOST_CHARTS} pictures, and only the first are drawn. To "
                "choose, give metric_names such as name/key.",
            )

    def _pictures_of(self, tag: str, slices: Slices) -> Iterator[Any]:
        table = SliceTable(slices, _MOST_CHARTS, self._labels)
        for column, results in table.columns.items():
            if all(is_number(value_of(each)) for each in results.values()):
                name = "/".join(map(str, (tag, *column)))
                yield _image(f"{name} by slice", slice_picture(table, column))

    def _of_array(self, tag: str, array: np.ndarray) -> Iterator[Any]:
        if array.dtype.kind not in "biuf":
            self.leave_out(tag, f"it cannot show an array of {array.dtype}")
        elif array.ndim == 0:
            yield from self.values(tag, array.item())
        elif array.ndim == 1 and len(array) <= _MOST_CHARTS:
            yield from self.values(tag, dict(zip(self._labels(len(array)), array.tolist(), strict=True)))
        elif array.ndim == 1 and np.isfinite(array).any():
            yield from summary.histogram(tag, array[np.isfinite(array)], bins=30).value
        elif array.ndim == 2 and array.shape[0] == array.shape[1] > 0:
            yield from self._picture(tag, pictures.confusion_matrix, array, self._labels(len(array)))
        elif array.shape[1:] == (2, 2) and len(array) <= _MOST_CHARTS:
            for label, table in zip(self._labels(len(array)), array, strict=True):
                yield from self._picture(f"{tag}/{label}", pictures.confusion_matrix, table, ["no", "yes"])
        else:
            self.leave_out(tag, f"it cannot show these values of shape {array.shape}")

    def _labels(self, count: int) -> Sequence[str]:
        names = self._class_names
        return names if names and len(names) == count else [str(index) for index in range(count)]


def hyperparameters(hparams: Mapping[str, Any]) -> list[Any]:
    """Only the start of the session. Given no list of metrics, TensorBoard shows all of the run's."""
    entries = leaves(hparams, is_leaf=lambda value: not isinstance(value, Mapping))
    _, start, _ = summary.hparams(
        {"/".join(map(str, keys)): _as_hparam(value) for keys, value in entries}, {}
    )
    return list(start.value)


def _is_plain_number(value: Any) -> bool:
    return is_number(value) and not is_distributed_tensor(value)


def _as_hparam(value: Any) -> bool | float | str:
    if isinstance(value, bool):
        return value
    return float(value) if isinstance(value, Real) else str(value)


def _array(values: Any) -> np.ndarray:
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    values = values.detach().cpu()
    return (values.double() if values.is_floating_point() else values).numpy()


def _image(tag: str, picture: pictures.Canvas) -> Any:
    width, height = picture.image.size
    image = {"width": width, "height": height, "colorspace": 3, "encoded_image_string": picture.png()}
    return _Value(tag=tag, image=image)


def _verbatim(text: str) -> str:
    """TensorBoard reads text as Markdown, except inside a fence that the text cannot close."""
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"
