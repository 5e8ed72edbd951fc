"""Ranks scores along dimension 1. Ties break in one way everywhere: of equal scores, the first is best."""

import numpy as np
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
    if scores.is_cpu and scores.ndim == 2 and scores.dtype != torch.bfloat16:
        # Along rows NumPy's argmax is vectorised, and up to ten times as quick as torch's.
        rows = scores.detach().numpy()
        index = rows.argmax(1)
        return torch.from_numpy(rows[np.arange(len(rows)), index]), torch.from_numpy(index)
    return scores.max(dim=1)


def place_of(index: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """How many of each row's scores are better than the one at its index."""
    own = scores.gather(1, index[:, None])
    is_earlier = torch.arange(scores.shape[1], device=scores.device) < index[:, None]
    return ((scores > own) | ((scores == own) & is_earlier)).sum(1)
