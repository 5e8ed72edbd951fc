"""Sums of each row's first k elements, for many k at once."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import torch

from ..exact import sum_each_sample
from ..row_sums import in_pieces

_FEW_ON_HOST = 8


def sums_up_to(rows: torch.Tensor, cutoffs: Sequence[int]) -> torch.Tensor:
    """A column for each k, with the bits of ``sum_each_sample(rows[:, :k])``.

    All are halved together, so the number of operations follows the largest k, and not how many there are.
    """
    lengths = tuple(min(k, rows.shape[1]) for k in cutoffs)
    if len(distinct := set(lengths)) <= (_FEW_ON_HOST if rows.is_cpu else 1):
        sums = {length: sum_each_sample(rows[:, :length]) for length in distinct}
        return torch.stack([sums[length] for length in lengths], dim=1)
    plan, sizes = _halvings(lengths, rows.shape[1])
    *steps, last = torch.from_numpy(plan).to(rows.device, non_blocking=True).split(sizes)
    # An accelerator takes larger pieces than usual, since each of them repeats all the halvings.
    return in_pieces(partial(_follow, steps, last), [rows], max(sizes) // (2 if rows.is_cpu else 8) + 1)


def _follow(steps: Sequence[torch.Tensor], last: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    # Adding -0.0 changes no number, so it stands in for whatever an element lacks.
    partial_sums = torch.nn.functional.pad(rows.T, (0, 0, 0, 1), value=-0.0)
    for step in steps:
        first, second, odd = partial_sums.index_select(0, step).chunk(3)
        partial_sums = (first + second).add_(odd)
    return partial_sums.index_select(0, last).T


@lru_cache(maxsize=8)
def _halvings(cutoffs: tuple[int, ...], width: int) -> tuple[np.ndarray, list[int]]:
    """For each halving, where each new element's three terms are. Last, where each cutoff's sum is."""
    lengths, of_cutoffs = np.unique(cutoffs, return_inverse=True)
    starts, zero, steps = np.zeros_like(lengths), width, []
    while lengths.max() > 1:
        halves = np.maximum(lengths // 2, 1)
        new_starts = halves.cumsum() - halves
        first = np.arange(halves.sum()) + np.repeat(starts - new_starts, halves)
        second = np.where(np.repeat(lengths > 1, halves), first + np.repeat(halves, halves), zero)
        odd = np.full_like(first, zero)
        odd[new_starts] = np.where(lengths > 2 * halves, starts + lengths - 1, zero)
        steps += [np.concatenate([np.append(terms, zero) for terms in (first, second, odd)])]
        starts, lengths, zero = new_starts, halves, len(first)
    steps.append(starts[of_cutoffs])
    return np.concatenate(steps), list(map(len, steps))
