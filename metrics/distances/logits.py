"""The inputs of metrics that read logits as probability distributions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ..classification.class_dim import ByClass
from ..classification.softmax import Softmax
from ..core.inputs import Batch, shapes_of
from ..core.tensors import as_batch, split_pair
from ..statistics import Count, NaNs, Statistic
from ..statistics.masks import mask_of


class LogitBatch(Batch):
    """Each position of logits of shape (N, classes, ...) is a sample."""

    @cached_property
    def softmax(self) -> Softmax:
        """Of y if it is read, and of y_pred."""
        return Softmax(*reversed(self.tensors))

    @cached_property
    def common_terms(self) -> dict[str, Statistic]:
        is_undefined = mask_of(lambda largest: ~(abs(largest) < math.inf).all(0), self.softmax.largest)
        return {
            "count": Count(len(is_undefined)),
            "nan": NaNs(is_undefined, "samples whose logits hold NaN, inf, or nothing but -inf"),
        }


@dataclass(frozen=True)
class LogitPairs(ByClass):
    """``(y_pred, y)``, both logits of shape (N, classes, ...)."""

    def check(self, *tensors: torch.Tensor) -> str:
        shape = tensors[0].shape
        if tensors[-1].shape != shape:
            raise ValueError(f"y_pred and y must have the same shape, got {shapes_of(*tensors)}")
        if len(shape) < 2 or 0 in shape:
            raise ValueError(
                f"Logits must have the shape {self.shape_of_scores()}, got {shapes_of(*tensors)}"
            )
        return ""

    def read(self, *tensors: torch.Tensor) -> LogitBatch:
        return LogitBatch(*map(self.classes_second, tensors))


@dataclass(frozen=True)
class Logits(LogitPairs):
    """Logits of shape (N, classes, ...): alone, or as ``(y_pred, y)``, whose y is never looked at."""

    fixed_classes: bool = False

    def unpack(self, output: Any) -> tuple[torch.Tensor, ...]:
        if isinstance(output, Mapping) and "y_pred" in output:
            output = output["y_pred"]
        elif isinstance(output, tuple | list) and output and _starts_with_batch(output):
            output = output[0]
        elif not isinstance(output, torch.Tensor):
            output = split_pair(output)[0]
        return (as_batch(output, "y_pred"),)

    def check(self, *tensors: torch.Tensor) -> str:
        super().check(*tensors)
        return f"{tensors[0].shape[self.class_dim]} classes" if self.fixed_classes else ""


def _starts_with_batch(output: Sequence[Any]) -> bool:
    """A list may also hold the logits of single samples, of which the first must not pass for all."""
    first, *others = (getattr(each, "shape", ()) for each in output)
    return isinstance(output, tuple) or (len(first) > 1 and (len(others) < 2 or set(others) != {first}))
