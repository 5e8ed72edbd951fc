"""How the batches' shares of one state become its total. There is a class for each kind of state."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from ...common.nested import leaves, map_tensors
from ..core.holding import WITHOUT_FLOAT64
from ..statistics import Count, Statistic, Sum
from ..statistics.sums import rounded_quotients
from .errors import UnmergeableError
from .statistics import Highest, IntegerSum, Lowest, RoundedSum, Variants

# An exact sum takes 568 bytes for each element.
WIDEST_EXACT_SUM = 1 << 16
_MOST_BYTES_IN_TRIAL = 1 << 24
_FEW_BATCHES, _MANY_BATCHES = 3, 1024


class Reduction(ABC):
    """A *share* is what the state holds after one batch alone.

    Args:
        name: The state's, with the way to it inside a collection or wrapper.
        default: What ``add_state`` was given.
    """

    def __init__(self, name: str, default: Any) -> None:
        self.name, self.default = name, default

    def blank(self) -> Any:
        """What the state is before each batch."""
        return own_copy(self.default)

    @abstractmethod
    def past(self, share: Any, is_long: bool) -> Any:
        """Something that the state could be after a few batches, or after very many, for a trial."""

    @abstractmethod
    def combined(self, earlier: Any, share: Any) -> Any:
        """What an update should make of that earlier state."""


class Folded(Reduction):
    """Its shares go into statistics, and are not kept."""

    @abstractmethod
    def terms(self, shares: Sequence[Any]) -> dict[str, Statistic]:
        """By a text that `total` gets back."""

    @abstractmethod
    def total(self, merged: dict[str, Any]) -> Any: ...


class Summed(Folded):
    """Its default counts once, and not for each batch."""

    def blank(self) -> torch.Tensor:
        return torch.zeros_like(self.default)

    def past(self, share: torch.Tensor, is_long: bool) -> torch.Tensor:
        if share.dtype == torch.bool:
            return share
        if not share.is_floating_point():
            return share + min(_batches(is_long) ** 2, torch.iinfo(share.dtype).max // 4)
        size = share.abs()
        # A long one swallows the terms whole, however they are added. A short one must not hide tiny ones.
        if is_long:
            return (size + 1) * 2.0**40
        return _FEW_BATCHES * size + torch.where(size > 0, 256 * size, 1).clamp(max=1)

    def combined(self, earlier: torch.Tensor, share: torch.Tensor) -> torch.Tensor:
        return earlier + share

    def terms(self, shares: Sequence[torch.Tensor]) -> dict[str, Statistic]:
        return {form: _sum_of(rows) for form, rows in _stacked_by_form(shares)}

    def total(self, merged: dict[str, Any]) -> torch.Tensor:
        parts = []
        for form, sums in sorted(merged.items()):
            dtype, shape = _read_form(form)
            if isinstance(sums, np.ndarray):
                sums = torch.from_numpy(rounded_quotients(sums, 1))
            # An int32 that would overflow stays an int64.
            fits = dtype.is_floating_point or dtype == torch.bool or torch.equal(sums.to(dtype).long(), sums)
            parts.append(sums.to(dtype if fits else sums.dtype).reshape(shape))
        # An empty default stands for a shape that the first batch sets.
        start = [self.default.cpu()] if self.default.numel() else []
        return reduce(torch.add, start + _of_one_shape(parts, self))


class Extreme(Folded):
    def __init__(self, name: str, default: torch.Tensor, is_highest: bool) -> None:
        super().__init__(name, default)
        self._is_highest, self._statistic = is_highest, Highest if is_highest else Lowest

    def past(self, share: torch.Tensor, is_long: bool) -> torch.Tensor:
        if share.dtype == torch.bool:
            past = ~share
        else:
            # Further out on either side: the update should replace the one, and keep the other.
            past = share + (share.abs().nan_to_num(0, 0) + 1) * (1 if is_long else -1)
        return self.combined(self.default, past) if self.default.numel() else past

    def combined(self, earlier: torch.Tensor, share: torch.Tensor) -> torch.Tensor:
        return self._statistic.merge([earlier, share])

    def terms(self, shares: Sequence[torch.Tensor]) -> dict[str, Statistic]:
        of_rows = torch.amax if self._is_highest else torch.amin
        return {form: self._statistic(of_rows(rows, 0)) for form, rows in _stacked_by_form(shares)}

    def total(self, merged: dict[str, Any]) -> torch.Tensor:
        parts = [part.reshape(_read_form(form)[1]) for form, part in sorted(merged.items())]
        extreme = self._statistic.merge(_of_one_shape(parts, self))
        # Whether 0 or -0 wins depends on their order.
        return extreme + 0.0 if extreme.is_floating_point() else extreme


class Constant(Folded):
    """A state that torchmetrics averages or stacks over ranks. That is right only if it is a setting."""

    def __init__(self, name: str, default: torch.Tensor, declared: str | None) -> None:
        super().__init__(name, default)
        self._declared = declared

    def past(self, share: torch.Tensor, is_long: bool) -> torch.Tensor:
        return share

    def combined(self, earlier: torch.Tensor, share: torch.Tensor) -> torch.Tensor:
        return share

    def terms(self, shares: Sequence[torch.Tensor]) -> dict[str, Statistic]:
        return {form: Variants([rows.amin(0), rows.amax(0)]) for form, rows in _stacked_by_form(shares)}

    def total(self, merged: dict[str, Any]) -> torch.Tensor:
        (form, values), *others = merged.items()
        if others or len(values) > 1:
            raise UnmergeableError(
                f"its state {self.name!r} differs between batches, and dist_reduce_fx={self._declared!r} "
                "does not say how they combine. Keep a sum and a count, or a list"
            )
        return values[0].reshape(_read_form(form)[1])


class Calls(Folded):
    """``update_count``, by which a formula may divide."""

    def past(self, share: int, is_long: bool) -> int:
        return share * _batches(is_long)

    def combined(self, earlier: int, share: int) -> int:
        return earlier + share

    def terms(self, shares: Sequence[int]) -> dict[str, Statistic]:
        return {"calls": Count(sum(shares))}

    def total(self, merged: dict[str, Any]) -> int:
        return merged["calls"]


class Listed(Reduction):
    """A list that each batch appends to. Its shares are kept, and joined in the order of the batches."""

    def past(self, share: Any, is_long: bool) -> Any:
        return share * _repeats_that_fit(share, _batches(is_long))

    def combined(self, earlier: Any, share: Any) -> Any:
        return earlier + share

    def items(self, share: Any) -> list[Any]:
        """Copies, since a share may hold the caller's own tensors."""
        if not isinstance(share, list):
            raise UnmergeableError(f"its update turns the list {self.name!r} into a {type(share).__name__}")
        return [kept_copy(item) if type(item) is torch.Tensor else self._plain(item) for item in share]

    def total(self, items: list[Any]) -> Any:
        return items

    def _plain(self, item: Any) -> Any:
        for _, leaf in leaves(item):
            if not (is_plain(leaf) or isinstance(leaf, torch.Tensor)):
                raise UnmergeableError(
                    f"its list {self.name!r} holds a {type(leaf).__name__}, which cannot be sent or saved "
                    "without a pickle. Keep tensors, numbers and strings"
                )
        return map_tensors(lambda tensor: kept_copy(tensor.as_subclass(torch.Tensor)), item)


class Concatenated(Listed):
    """A tensor that each batch adds rows to."""

    def past(self, share: torch.Tensor, is_long: bool) -> torch.Tensor:
        return torch.cat([torch.atleast_1d(share)] * _repeats_that_fit(share, _batches(is_long)))

    def combined(self, earlier: torch.Tensor, share: torch.Tensor) -> torch.Tensor:
        return self.total([earlier, share])

    def items(self, share: torch.Tensor) -> list[Any]:
        return super().items([share])

    def total(self, items: list[Any]) -> torch.Tensor:
        return torch.cat([*map(torch.atleast_1d, items)])


def reduction_for(name: str, default: Any, declared: str | None) -> Reduction:
    """``declared`` is the state's ``dist_reduce_fx``, or the name of the function that it was given."""
    if isinstance(default, list):
        if declared in ("cat", None):
            return Listed(name, default)
    elif default.is_complex():
        raise UnmergeableError(f"its state {name!r} is complex. Keep its two parts as states of their own")
    elif declared == "sum":
        return Summed(name, default)
    elif declared in ("max", "min"):
        return Extreme(name, default, is_highest=declared == "max")
    elif declared in ("mean", None):
        return Constant(name, default, declared)
    elif declared == "cat" and not default.numel():
        return Concatenated(name, default)
    raise UnmergeableError(
        f"its state {name!r} is reduced by {declared}, which need not suit single batches. "
        'Use dist_reduce_fx="sum", "max" or "min" for a tensor, and "cat" for a list'
    )


def own_copy(state: Any) -> Any:
    """One that an update may change. The items of a list are shared."""
    return state.clone() if isinstance(state, torch.Tensor) else copy.copy(state)


def kept_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Where it can be worked on later: XLA has neither float64 nor inference mode."""
    is_far = not tensor.is_cpu and tensor.device.type in WITHOUT_FLOAT64
    return tensor.detach().cpu() if is_far else tensor.detach().clone()


def is_plain(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str, bytes)


def bytes_in(tree: Any) -> int:
    return sum(leaf.nbytes for _, leaf in leaves(tree) if isinstance(leaf, torch.Tensor))


def _batches(are_many: bool) -> int:
    return _MANY_BATCHES if are_many else _FEW_BATCHES


def _of_one_shape(parts: list[torch.Tensor], reduction: Reduction) -> list[torch.Tensor]:
    """Without those that no batch has touched. Broadcasting would spread a short part over a long one."""
    if len(parts) == 1:
        return parts
    blank = reduction.blank().cpu()
    touched = [each for each in parts if each.dtype != blank.dtype or not torch.equal(each, blank)] or parts
    if len({each.squeeze().shape for each in touched}) > 1:
        shapes = ", ".join(dict.fromkeys(str([*each.shape]) for each in touched))
        raise UnmergeableError(
            f"its batches give the state {reduction.name!r} the shapes {shapes}. Give all batches the same "
            "number of outputs, or the state its full shape in add_state"
        )
    return touched


def _repeats_that_fit(share: Any, wanted: int) -> int:
    """An update may join its earlier items, or go through them."""
    size = bytes_in(share) + 1024 * (len(share) if isinstance(share, list) else 0)
    return max(1, min(wanted, _MOST_BYTES_IN_TRIAL // max(size, 1)))


def _stacked_by_form(shares: Sequence[torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """Flat rows for each dtype and shape, since an update may widen its state to suit its input."""
    forms = [*map(attrgetter("dtype", "shape"), shares)]
    is_one_form = forms.count(forms[0]) == len(forms)
    for dtype, shape in forms[:1] if is_one_form else dict.fromkeys(forms):
        alike = [*shares] if is_one_form else [*compress(shares, map((dtype, shape).__eq__, forms))]
        rows = (torch.stack(alike) if len(alike) > 1 else alike[0]).reshape(len(alike), shape.numel())
        form = " ".join([str(dtype).removeprefix("torch."), *map(str, shape)])
        yield form, rows


def _read_form(form: str) -> tuple[torch.dtype, list[int]]:
    dtype, *shape = form.split()
    return getattr(torch, dtype), [*map(int, shape)]


def _sum_of(rows: torch.Tensor) -> Statistic:
    if not rows.is_floating_point():
        return IntegerSum(rows)
    if rows.shape[1] <= WIDEST_EXACT_SUM:
        return Sum(rows)
    return RoundedSum(reduce(torch.add, rows[1:], rows[0].double()))
