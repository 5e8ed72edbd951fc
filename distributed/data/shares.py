"""Notices a metric that counts samples more than once, although no `evaluate` has looked at its loader.

A loader cannot know a metric's group, nor a metric its loader's. So the metric marks its first batch with
what its rank is reading, and the marks travel with its result. Equal marks show ranks that were given the
same samples, as in tensor parallelism. Under accelerate and Lightning, a mark also tells of a padded loader.
"""

import warnings
import weakref
from collections import Counter
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from ...common.nested import leaves
from ..backends.torch.dtensors import local_part
from ..discovery import GroupLike, channel_of
from ..errors import name_ranks
from ..exchange.channel import Channel
from .fingerprints import fingerprint, varies
from .frameworks import Loop, current_loop, unfinished_loader
from .padding import CURE, untold_padding
from .positions import latest_positions

_SANITY_CHECK = "sanity check"
# Fewer labels than this may well be equal on two ranks by chance.
_TELLING_LABELS = 32

# A pass that has ended, or is dropped half way, just disappears.
_latest: ContextVar["weakref.ref[Share] | None"] = ContextVar("share", default=None)


class Mark(NamedTuple):
    """Of a metric's first batch on one rank.

    Attributes:
        digest: Empty if equal digests would prove nothing.
        is_from_share: Our loader made the batch, so equal digests are proof and not just a strong hint.
        fault: What is wrong with the loop of another library that gave the batch.
    """

    digest: str = ""
    is_from_share: bool = False
    fault: str = ""


class Share:
    """What this rank reads in one pass over some data, if other ranks of the job may read the same.

    Args:
        dealt_in: The channel of ranks that are known to have other samples.
        label: Tells it from the shares of other data, and from other shares of this data. Without one,
            equal batches prove nothing if all their samples are equal too.
    """

    def __init__(self, dealt_in: Channel | None = None, label: str = "") -> None:
        self.dealt_in, self._label = dealt_in, label
        self.digest: str | None = None
        self._has_begun = False

    def note(self, batch: Any) -> None:
        """For each batch that the rank is given."""
        if not self._has_begun:
            self._has_begun = True
            self.digest = fingerprint([self._label, batch]) if self._label or varies(batch) else None
        if self.digest is not None:
            _latest.set(weakref.ref(self))


def mark_of(inputs: Any, group: GroupLike) -> Mark | None:
    """For a metric's first inputs. Ranks with the same batch may still each give it a part of their own."""
    if (reference := _latest.get()) is None or (share := reference()) is None:
        return None if (loop := current_loop()) is None else _mark_in(loop, inputs, group)
    channel = channel_of(group)
    if channel.size == 1 or channel is share.dealt_in:
        return None
    return Mark(fingerprint([share.digest, inputs]), is_from_share=True)


def warn_if_counted_again(metric: str, by_rank: Sequence[tuple[str, bool, str] | None]) -> None:
    """An exchange turns the marks into plain tuples."""
    marks = [Mark(*each) if each else Mark() for each in by_rank]
    digests, fault = [mark.digest for mark in marks], max(mark.fault for mark in marks)
    commonest, times = next(iter(Counter(filter(None, digests)).most_common(1)), ("", 0))
    ranks = name_ranks(rank for rank, each in enumerate(digests) if each == commonest) if times > 1 else None
    if fault == _SANITY_CHECK:
        if (loop := current_loop()) is not None and loop.is_sanity_check:
            return
        text = "still holds the samples of Lightning's sanity check. Reset it in on_validation_epoch_start."
    elif ranks and Mark(commonest, is_from_share=True) in marks:
        text = (
            f"counts each sample {times} times: {ranks} of its group were given the same samples. Give it "
            'the group of ranks that share out the data, as the loader has it, such as group=mesh["dp"].'
        )
    elif ranks:
        text = (
            f"probably counts each sample {times} times: {ranks} began with the same samples, and compute() "
            "adds up all ranks. Give each rank its own samples, as instep.distributed.eval_loader does, and "
            "leave out gather_for_metrics and all_gather. Or build the metric with group=local()."
        )
    elif fault and fault != untold_padding(unfinished_loader()):
        text = f"is skewed, since {fault}. {CURE}"
    else:
        return
    warnings.warn(f"{metric} {text}", stacklevel=1)


def _mark_in(loop: Loop, inputs: Any, group: GroupLike) -> Mark | None:
    """The fault waits for the result, since only the other ranks' marks show whether inputs were gathered."""
    if loop.is_sanity_check:
        return Mark(fault=_SANITY_CHECK)
    is_from_eval_loader = latest_positions() is not None
    if is_from_eval_loader or channel_of(group).size == 1:
        return None
    return Mark(fingerprint(inputs) if _is_telling(inputs) else "", fault=untold_padding(loop.loader) or "")


def _is_telling(inputs: Any) -> bool:
    """Whether other samples could hardly give the same inputs."""
    tensors = (local_part(each) for _, each in leaves(inputs) if isinstance(each, torch.Tensor))
    return any(
        each.numel() >= _TELLING_LABELS or (each.is_floating_point() and bool(each.frac().any()))
        for each in tensors
        if each.layout == torch.strided and not each.is_nested and varies(each)
    )
