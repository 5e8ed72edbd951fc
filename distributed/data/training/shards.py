"""Ends a pass on all ranks when the first runs out, without an exchange at every step."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, TypeVar

from ...errors import name_ranks
from ...exchange.channel import Channel
from ..fingerprints import fingerprint, varies
from ..loader import logger

T = TypeVar("T")

READ_AHEAD = 16
_TAG = "a pass over a sharded train_loader"


def ending_together(
    batches: Iterator[tuple[Any, T]], channel: Channel, if_parts_are_equal: Callable[[], None]
) -> Iterator[tuple[Any, T]]:
    """Each rank holds some batches in hand, and the ranks agree on how many all of them have."""
    if channel.size == 1:
        yield from batches
        return
    in_hand: deque[tuple[Any, T]] = deque()

    def read(count: int) -> None:
        with channel.guard(_TAG):
            in_hand.extend(islice(batches, count))

    read(READ_AHEAD)
    digest = fingerprint(in_hand[0][0]) if in_hand and varies(in_hand[0][0]) else None
    counts, digests = zip(*channel.gather(_TAG, (len(in_hand), digest)), strict=True)
    if digest is not None and len(set(digests)) == 1:
        if_parts_are_equal()
    while True:
        for _ in range(min(counts)):
            # One for each that goes, so that loading keeps its pace.
            read(1)
            yield in_hand.popleft()
        if min(counts) < READ_AHEAD:
            break
        counts = channel.gather(_TAG, len(in_hand))
    if channel.rank == 0 and max(counts) > min(counts):
        empty = name_ranks(rank for rank, count in enumerate(counts) if count == min(counts))
        logger.warning("train_loader ends this pass: %s ran out of data, and the others have more", empty)
