"""Ranks scores along dimension 1. Ties break in one way everywhere: of equal scores, the first is best."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from ..kernels.elements import readable
from ..kernels.loading import kernels_serve
from ..kernels.ranks import find_best, find_places
from ..statistics.masks import as_array, columns_first, is_on_host

_FULLY_SUPPORTED = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}
_SCORES_IN_CACHE = 1 << 17
# NumPy vectorises along the last dimension, where it needs about this many.
_LONG_ENOUGH = 32
_MOST_TO_INSERT = 256


def comparable(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, in a dtype that torch can compare and reduce. Not so float8 or uint16, say."""
    if tensor.dtype in _FULLY_SUPPORTED:
        return tensor
    return tensor.byte() if tensor.dtype == torch.bool else tensor.double()


def best_of(scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The best score and its index. If any score is NaN so is the best, and its index means nothing."""
    if not is_on_host(scores):
        return scores.max(dim=1)
    if scores.ndim == 2:
        best, index = _best_in_rows(scores)
        return torch.from_numpy(best), torch.from_numpy(index)
    if scores.stride(1) == 1:
        best, index = _best_in_rows(scores.movedim(1, -1).flatten(0, -2))
    elif math.prod(scores.shape[2:]) >= _LONG_ENOUGH:
        best, index = _best_in_planes(scores.flatten(2))
    else:
        return scores.max(dim=1)
    shape = (len(scores), *scores.shape[2:])
    return torch.from_numpy(best.reshape(shape)), torch.from_numpy(index.reshape(shape))


def best_among(scores: torch.Tensor, is_eligible: torch.Tensor) -> torch.Tensor:
    """The index of each row's best eligible score, or -1 if it has none. A NaN makes it any of them."""
    if not is_on_host(scores):
        best, index = scores.where(is_eligible, -torch.inf).max(1)
        # Eligible scores may themselves be -inf, and then the first of them is best.
        has_any, first = is_eligible.byte().max(1)
        return index.where(best > -torch.inf, first).where(has_any > 0, -1)
    # Most are not eligible, as a rule, so only the others are read.
    found, index = np.flatnonzero(is_eligible.numpy()), np.full(len(scores), -1, np.int64)
    bounds = found.searchsorted(np.arange(len(scores) + 1) * scores.shape[1])
    if len(rows := np.flatnonzero(counts := bounds[1:] - bounds[:-1])):
        values, starts = as_array(scores.take(torch.from_numpy(found))), bounds[rows]
        bests = np.flatnonzero(~(values < np.maximum.reduceat(values, starts).repeat(counts[rows])))
        index[rows] = found[bests[bests.searchsorted(starts)]] - rows * scores.shape[1]
    return torch.from_numpy(index)


def place_of(index: torch.Tensor, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The score at each row's index, and how many of the row's scores are better.

    That score is NaN if any in the row is. An int64 index outside the row stands for its nearest end.
    """
    length = scores.shape[1]
    if not is_on_host(scores):
        index = index.clamp(0, length - 1)[:, None]
        own, is_earlier = scores.gather(1, index), torch.arange(length, device=scores.device) < index
        places, best = torch.where(is_earlier, scores >= own, scores > own).sum(1), scores.amax(1)
        return best.where(best.isnan(), own[:, 0]), places
    own, places = _empty_results(scores, len(scores))
    if _kernels_rank(scores) and index.shape == places.shape:
        find_places(own, places, readable(scores), readable(index))
    else:
        columns = index.numpy().clip(0, length - 1)
        for piece in _pieces(len(scores), length):
            own[piece], places[piece] = _places_in_rows(columns[piece], as_array(scores[piece]))
    return torch.from_numpy(own), torch.from_numpy(places)


def order_of_best(scores: torch.Tensor, depth: int, *, breaks_ties: bool = True) -> torch.Tensor:
    """The indices of that many of each row's scores, from the best down. A NaN may stand anywhere."""
    if depth <= _MOST_TO_INSERT and _kernels_rank(scores):
        order = np.empty((len(scores), min(depth, scores.shape[1])), np.int64)
        find_best(order, readable(scores))
        return torch.from_numpy(order)
    if not breaks_ties:
        return scores.topk(depth).indices
    if not is_on_host(scores) or 4 * depth > scores.shape[1]:
        return scores.argsort(dim=1, descending=True, stable=True)[:, :depth]
    # topk is much quicker than a sort, but breaks ties as it likes.
    best, order = scores.topk(depth + 1)
    if (has_ties := (best[:, 1:] == best[:, :-1]).any(1)).any():
        order[has_ties] = scores[has_ties].argsort(dim=1, descending=True, stable=True)[:, : depth + 1]
    return order[:, :depth]


def _kernels_rank(scores: torch.Tensor) -> bool:
    """They compare in float64, which would round large integers, and count in int32."""
    return kernels_serve(scores) and scores.dtype != torch.int64 and scores.shape[1] < 2**31


def _pieces(count: int, scores_in_each: int) -> Iterator[slice]:
    step = max(_SCORES_IN_CACHE // scores_in_each, 1)
    return (slice(start, start + step) for start in range(0, count, step))


def _empty_results(scores: torch.Tensor, shape: int | tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """For a score and an index."""
    dtype = np.float32 if scores.dtype == torch.float32 else as_array(scores[:0]).dtype
    return np.empty(shape, dtype), np.empty(shape, np.int64)


def _best_in_rows(scores: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    count, classes = scores.shape
    if classes < _LONG_ENOUGH and count > 32 * _LONG_ENOUGH:
        best, index = _best_in_planes(scores.T[None])
        return best[0], index[0]
    if (
        count > 1
        and count * classes > _SCORES_IN_CACHE
        and (scores.itemsize == 2 or not scores.is_contiguous())
    ):
        # These are copied, so a piece at a time.
        best, index = zip(*(_best_in_rows(scores[piece]) for piece in _pieces(count, classes)), strict=True)
        return np.concatenate(best), np.concatenate(index)
    rows = as_array(scores)
    index = rows.argmax(1)
    return rows[np.arange(count), index], index


def _best_in_planes(scores: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Of (samples, classes, positions). Unlike argmax, a maximum vectorises along the positions."""
    count, classes, positions = scores.shape
    best, index = _empty_results(scores, (count, positions))
    countdown = np.arange(classes, 0, -1, np.min_scalar_type(classes))[:, None]
    for samples in _pieces(count, classes * positions):
        for part in _pieces(positions, min(classes, _LONG_ENOUGH)):
            planes = np.ascontiguousarray(as_array(scores[samples, :, part]))
            highest = planes.max(1, out=best[samples, part])
            from_end = ((planes == highest[:, None]).view(np.uint8) * countdown).max(1)
            index[samples, part] = classes - from_end
    return best, index


def _places_in_rows(index: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    own, rows = rows[np.arange(len(rows)), index], columns_first(rows)
    narrow = np.min_scalar_type(rows.shape[1])
    is_better, is_equal = rows > own[:, None], rows == own[:, None]
    has_nan = np.isnan(rows.max())
    if has_nan or np.count_nonzero(is_equal) > len(rows):
        is_earlier = np.empty_like(is_equal)
        np.less(np.arange(rows.shape[1], dtype=narrow), index.astype(narrow)[:, None], out=is_earlier)
        is_better |= is_equal & is_earlier
    places = is_better.view(np.uint8).sum(1, narrow)
    return np.where(np.isnan(rows).any(1), np.nan, own) if has_nan else own, places
