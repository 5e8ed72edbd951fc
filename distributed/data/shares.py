"""Notices a metric that merges over ranks which were given the same samples, as in tensor parallelism.

A loader cannot know a metric's group, nor a metric its loader's. So the metric marks its first batch with
the share of the data that its rank is reading, and the marks travel with its result.
"""

import warnings
import weakref
from collections import Counter
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from ..discovery import GroupLike, channel_of
from ..errors import name_ranks
from ..exchange.channel import Channel
from .fingerprints import fingerprint, varies

# A pass that has ended, or is dropped half way, just disappears.
_latest: ContextVar["weakref.ref[Share] | None"] = ContextVar("share", default=None)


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


def mark_of(inputs: Any, group: GroupLike) -> str | None:
    """For a metric's first inputs. Ranks with the same batch may still each give it a part of their own."""
    if (reference := _latest.get()) is None or (share := reference()) is None:
        return None
    channel = channel_of(group)
    return None if channel.size == 1 or channel is share.dealt_in else fingerprint([share.digest, inputs])


def warn_if_counted_again(metric: str, marks: Sequence[str | None]) -> None:
    """``marks`` are by rank."""
    for mark, times in Counter(filter(None, marks)).most_common(1):
        if times > 1:
            ranks = name_ranks(rank for rank, each in enumerate(marks) if each == mark)
            warnings.warn(
                f"{metric} counts each sample {times} times: {ranks} of its group were given the same "
                "samples. Give it the group of ranks that share out the data, as the loader has it, such as "
                'group=mesh["dp"].',
                stacklevel=1,
            )
