"""Where scores have their classes: in dimension 1, or last, as a language model's have."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...common.arguments import check_choice, check_int
from ..core.inputs import Inputs, shapes_of

_SCORES_AT_A_TIME = 1 << 24
# Each piece costs it some more operations.
_SCORES_ON_ACCELERATOR = 1 << 26


@dataclass(frozen=True)
class ByClass(Inputs):
    """Inputs whose first tensor may be scores (N, classes, ...), or with ``class_dim=-1`` (N, ..., classes).

    They are checked and held as they came, and `read` works on a view.
    """

    class_dim: int = field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        check_choice("class_dim", check_int("class_dim", self.class_dim), (1, -1))

    def classes_second(self, scores: torch.Tensor) -> torch.Tensor:
        return scores if self.class_dim == 1 or scores.ndim < 3 else scores.movedim(-1, 1)

    def classes_for(self, y_pred: torch.Tensor, y: torch.Tensor) -> int:
        """How many scores there are for each target, or 0 if the shapes do not fit."""
        return y_pred.shape[self.class_dim] if _fit(y_pred.shape, y.shape, self.class_dim) else 0

    def shape_of_scores(self, classes: object = "classes") -> str:
        return f"(N, {classes}, ...)" if self.class_dim == 1 else f"(N, ..., {classes})"

    def wrong_shapes(self, expected: str, y_pred: torch.Tensor, y: torch.Tensor) -> ValueError:
        """It names the cure if the classes seem to be at the other end."""
        seems_turned = _fit(y_pred.shape, y.shape, -self.class_dim) and not self.classes_for(y_pred, y)
        cure = self._try_the_other_end() * seems_turned
        return ValueError(f"y_pred and y must {expected}, got {shapes_of(y_pred, y)}{cure}")

    def _cure_for_layout(self, *tensors: torch.Tensor) -> str:
        # Where no labels tell the two apart, sequences of another length seem to have other classes.
        return self._try_the_other_end() * (tensors[0].ndim > 2 and tensors[0].shape == tensors[-1].shape)

    def _try_the_other_end(self) -> str:
        where = "the last dimension" if self.class_dim == 1 else "dimension 1"
        return f". If the classes are in {where}, give class_dim={-self.class_dim}."

    def _samples_at_a_time(self, *tensors: torch.Tensor) -> int | None:
        # A slice such as logits[:, :-1] is a matrix of rows only within each sample, and else a copy.
        scores = tensors[0]
        room = _SCORES_AT_A_TIME if scores.is_cpu else _SCORES_ON_ACCELERATOR
        return -(-room * len(scores) // scores.numel()) if scores.numel() > room else None


def read_classes_from(class_dim: int, metric: Any) -> None:
    """For a metric whose inputs are an attribute of its class, which a subclass may have replaced."""
    if check_int("class_dim", class_dim) != 1:
        metric.inputs = replace(metric.inputs, class_dim=class_dim)


def _fit(scores: torch.Size, targets: torch.Size, class_dim: int) -> bool:
    return len(scores) > 1 and targets == (scores[:1] + scores[2:] if class_dim == 1 else scores[:-1])
