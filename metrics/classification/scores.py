"""Ranks scores along dimension 1. Ties break in one way everywhere: of equal scores, the first is best."""

import math
from collections.abc import Iterator
from itertools import product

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
# Rising scores cost each of them a move past all these.
_MOST_TO_INSERT = 32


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
    positions = math.prod(scores.shape[2:])
    if scores.stride(1) != 1 and positions < _LONG_ENOUGH <= scores.shape[1]:
        return scores.max(dim=1)
    is_dense = scores.is_contiguous() or scores.movedim(1, -1).is_contiguous()
    if not is_dense and len(pieces := [*_pieces(len(scores), scores[0].numel())]) > 1:
        # Flattening copies these, so a piece at a time.
        bests, indices = zip(*(best_of(scores[piece]) for piece in pieces), strict=True)
        return torch.cat(bests), torch.cat(indices)
    if scores.stride(1) == 1:
        best, index = _best_in_rows(scores.movedim(1, -1).flatten(0, -2))
    else:
        best, index = _best_in_planes(scores.flatten(2))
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
    rows = np.flatnonzero((counts := bounds[1:] - bounds[:-1]) > 0)
    if len(found) > len(rows):
        values, starts = as_array(scores.take(torch.from_numpy(found))), bounds[rows]
        bests = np.flatnonzero(~(values < np.maximum.reduceat(values, starts).repeat(counts[rows])))
        found = found[bests[bests.searchsorted(starts)]]
    index[rows] = found - rows * scores.shape[1]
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


def order_of_best(scores: torch.Tensor, depth: int) -> torch.Tensor:
    """The indices of that many of each row's scores, from the best down. A NaN may stand anywhere."""
    if depth <= _MOST_TO_INSERT and _kernels_rank(scores):
        order = np.empty((len(scores), min(depth, scores.shape[1])), np.int64)
        find_best(order, readable(scores))
        return torch.from_numpy(order)
    if not is_on_host(scores) or 4 * depth > scores.shape[1] or scores.itemsize <= 2:
        return scores.argsort(dim=1, descending=True, stable=True)[:, :depth]
    # topk is much quicker than a sort, but breaks ties as it likes. Narrow dtypes nearly always have some.
    best, order = scores.topk(depth + 1)
    if (has_ties := (best[:, 1:] == best[:, :-1]).any(1)).any():
        order[has_ties] = scores[has_ties].argsort(dim=1, descending=True, stable=True)[:, : depth + 1]
    return order[:, :depth]


def best_few(scores: torch.Tensor, depth: int) -> torch.Tensor:
    """That many of each row's scores, from the best down. None may be NaN."""
    if is_on_host(scores) and 16 * depth > scores.shape[1]:
        rising = np.sort(as_array(scores))
        return torch.from_numpy(rising[:, : -depth - 1 : -1].copy()).to(scores.dtype)
    if depth <= _MOST_TO_INSERT and _kernels_rank(scores):
        return scores.gather(1, order_of_best(scores, depth))
    return scores.topk(depth).values


def _kernels_rank(scores: torch.Tensor) -> bool:
    """They compare in float64, which would round large integers, count in int32, and copy a slice."""
    return (
        kernels_serve(scores)
        and scores.is_contiguous()
        and scores.dtype != torch.int64
        and scores.shape[1] < 2**31
    )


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
        best, index = _best_in_planes(scores[:, :, None])
        return best[:, 0], index[:, 0]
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
    """Of (samples, classes, positions)."""
    count, classes, positions = scores.shape
    best, index = _empty_results(scores, (count, positions))
    depth = min(classes, _LONG_ENOUGH)
    for samples, part in product(_pieces(count, depth * positions), _pieces(positions, depth)):
        own_best, own_index = best[samples, part], index[samples, part]
        for some in _pieces(classes, own_best.size):
            highest, first = _best_in_columns(as_array(scores[samples, some, part]).transpose(1, 0, 2))
            if some.start:
                np.copyto(own_index, first.astype(np.int64) + some.start, where=highest > own_best)
                np.maximum(own_best, highest, out=own_best)
            else:
                own_best[...], own_index[...] = highest, first
    return best, index


def _best_in_columns(planes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Along the first dimension, where a maximum is vectorised and argmax is not."""
    classes, shape = len(planes), planes.shape[1:]
    rows = np.ascontiguousarray(planes).reshape(classes, -1)
    countdown, highest = np.arange(classes, 0, -1).astype(np.min_scalar_type(classes)), rows.max(0)
    from_end = ((rows == highest).view(np.uint8) * countdown[:, None]).max(0)
    return highest.reshape(shape), (classes - from_end).reshape(shape)


def _places_in_rows(index: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    own, rows = rows[np.arange(len(rows)), index], columns_first(rows)
    narrow = np.min_scalar_type(rows.shape[1])
    is_better = rows > own[:, None]
    # Scores that are neither above nor below are ties or NaN.
    if np.count_nonzero(is_better) + np.count_nonzero(rows < own[:, None]) < rows.size - len(rows):
        is_earlier = np.empty_like(is_better)
        np.less(np.arange(rows.shape[1], dtype=narrow), index.astype(narrow)[:, None], out=is_earlier)
        is_better |= (rows == own[:, None]) & is_earlier
        if np.isnan(rows.max()):
            own[np.isnan(rows).any(1)] = np.nan
    return own, is_better.view(np.uint8).sum(1, narrow)
