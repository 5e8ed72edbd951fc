"""Takes each batch's share of the states, and folds the shares of many batches into statistics at once."""

from typing import Any

import torch

from ...common.nested import leaves, map_tensors
from ...distributed.exchange.wire import digest
from ..core.state import State
from ..statistics import Count, Statistic
from . import trial
from .call import Call
from .errors import UnmergeableError, outside_add_state
from .kept import Items, KeptBatches, Passes, Place
from .reductions import Folded, Listed, bytes_in, is_plain, kept_copy
from .statistics import Variants
from .worker import Assigned, Worker

# The names of statistics that belong to no one state. Those of a state are "its name|a form".
KEPT, ASSIGNED, REFUSALS = "kept", "assigned", "refusals"

_MOST_BATCHES = 256
_MOST_BYTES = 1 << 20


class Shares:
    """Those that a state has yet to take in. It is the metric's feed."""

    def __init__(self, worker: Worker, state: State, rank: int) -> None:
        self._worker, self._state, self._rank = worker, state, rank
        numbered = list(enumerate(worker.reductions))
        self._folded = [(index, each) for index, each in numbered if isinstance(each, Folded)]
        self._listed = [(index, each) for index, each in numbered if isinstance(each, Listed)]
        self._passes, self._capacity = Passes(), 0
        self.discard()

    def add(self, call: Call, count: int) -> None:
        """An error of the metric's own is raised, and changes nothing."""
        worker = self._worker
        if worker.refusal is not None:
            self._refuse(worker.refusal)
            return
        try:
            if trial.is_due(worker.batches_seen + 1):
                shares, assigned = trial.update_with_trial(worker, call)
            elif worker.has_users_class and not worker.has_network:
                shares, assigned = trial.update_with_quick_trial(worker, call)
            elif worker.only_counts and self._held:
                # Counts are exact however they are grouped, so the last share simply runs on.
                shares, assigned = worker.update(call, self._held[-1])
                self._held.pop()
            else:
                shares, assigned = worker.update(call)
            items = [reduction.items(shares[index]) for index, reduction in self._listed]
            assigned = _as_plain(assigned) if assigned else assigned
        except UnmergeableError as error:
            self._refuse(str(error))
            return
        except Exception:
            # As for instep's own metrics, an empty batch need not be one that the update can take.
            if count:
                raise
            return
        worker.batches_seen += count > 0
        # A state that was replaced, and not added to, may be the caller's own tensor.
        folded = [shares[index] for index, _ in self._folded] if self._listed else shares
        self._held.append(folded if worker.is_all_torchmetrics else [*map(_copied, folded)])
        self._count += count
        self._assigned[digest(assigned) if assigned else ""] = assigned
        if self._listed:
            self._places.append(self._passes.place_of_batch())
            self._kept.append(items)
        if not self._capacity:
            self._capacity = max(
                1 + worker.only_counts, min(_MOST_BATCHES, _MOST_BYTES // (bytes_in(self._held) or 1))
            )
        if len(self._held) >= self._capacity:
            self._fold()

    def fold_held(self) -> None:
        self._fold()
        try:
            self._worker.check_unchanged()
        except UnmergeableError as error:
            self._refuse(str(error))

    release = fold_held

    def discard(self) -> None:
        self._held: list[list[Any]] = []
        self._kept: list[Items] = []
        self._places: list[Place] = []
        self._assigned: dict[str, Assigned] = {}
        self._count = 0

    def _fold(self) -> None:
        if not self._held:
            return
        # State is made and changed in inference mode alone, whatever mode the caller is in.
        with torch.inference_mode():
            assigned = Variants([*self._assigned.values()])
            terms: dict[str, Statistic] = {"count": Count(self._count), ASSIGNED: assigned}
            for (_, reduction), shares in zip(self._folded, zip(*self._held, strict=True), strict=True):
                terms |= {f"{reduction.name}|{form}": each for form, each in reduction.terms(shares).items()}
            if self._listed:
                terms[KEPT] = KeptBatches(self._rank, self._places, self._kept)
            self._state.add(terms)
        self.discard()

    def _refuse(self, reason: str) -> None:
        """Other ranks may have no batch that shows it, so ``compute`` raises it on all."""
        self._worker.refusal = reason
        self._state.add({"count": Count(1), REFUSALS: Variants([reason])})


def _copied(share: Any) -> Any:
    return kept_copy(share) if isinstance(share, torch.Tensor) else share


def _as_plain(assigned: Assigned) -> Assigned:
    """An update may note a setting, such as its input's dtype. All batches must then note the same."""
    plain = {}
    for name, value in sorted(assigned.items()):
        if isinstance(value, torch.dtype):
            plain[name] = {"dtype": str(value).removeprefix("torch.")}
        elif all(is_plain(leaf) or type(leaf) is torch.Tensor for _, leaf in leaves(value)):
            value = tuple(value) if isinstance(value, torch.Size) else value
            plain[name] = {"value": map_tensors(lambda each: each.detach().to("cpu", copy=True), value)}
        else:
            raise outside_add_state(name)
    return plain


def from_plain(assigned: Assigned) -> Assigned:
    return {
        name: getattr(torch, each["dtype"]) if "dtype" in each else each["value"]
        for name, each in assigned.items()
    }
