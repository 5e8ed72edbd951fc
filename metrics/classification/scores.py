"""Ranks scores along dimension 1. Ties break in one way everywhere: of equal scores, the first is best."""

import torch

_FULLY_SUPPORTED = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}


def comparable(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, in a dtype that torch can compare and reduce. Not so float8 or uint16, say."""
    if tensor.dtype in _FULLY_SUPPORTED:
        return tensor
    return tensor.byte() if tensor.dtype == torch.bool else tensor.double()


def best_of(scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The best score and its index. That score is NaN if any is, so one pass finds the NaNs too."""
    best, index = scores.max(dim=1)
    return best, index


def place_of(index: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """How many of each row's scores are better than the one at its index."""
    own = scores.gather(1, index[:, None])
    is_earlier = torch.arange(scores.shape[1], device=scores.device) < index[:, None]
    return ((scores > own) | ((scores == own) & is_earlier)).sum(1)
