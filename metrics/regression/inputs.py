"""The inputs of metrics that compare one number with one number."""

from dataclasses import dataclass

import torch

from ..core.inputs import PairBatch, Pairs, shapes_of


@dataclass(frozen=True)
class Scalars(Pairs):
    """``(y_pred, y)``, each of shape (N,) or (N, 1)."""

    def check(self, *tensors: torch.Tensor) -> str:
        if any(tensor.shape[1:] not in ((), (1,)) for tensor in tensors):
            raise ValueError(f"y_pred and y must have the shape (N,) or (N, 1), got {shapes_of(*tensors)}")
        return super().check(*tensors)

    def widened(self) -> Pairs:
        return Pairs()


@dataclass(frozen=True)
class Elements(Pairs):
    """``(y_pred, y)`` of any one shape. Each element is a sample."""

    def read(self, *tensors: torch.Tensor) -> PairBatch:
        return PairBatch(*(tensor.flatten() for tensor in tensors))
