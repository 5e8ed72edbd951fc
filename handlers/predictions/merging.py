"""Merges sorted streams of rows, holding about a block of each."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ...distributed.exchange.channel import Channel
from .rows import Rows, in_blocks

# What all ranks together send in one exchange.
_ROUND_BYTES = 1 << 21

Fetch = Callable[[Sequence[bool]], Sequence[Rows | None]]
"""Gives the next block of each stream that is asked for one. None for the others, and after its last."""


def merged(streams: Sequence[Iterator[Rows]]) -> Iterator[Rows]:
    def fetch(asked: Sequence[bool]) -> list[Rows | None]:
        return [next(each, None) if is_asked else None for each, is_asked in zip(streams, asked, strict=True)]

    return _merged(fetch, len(streams))


def merged_over_ranks(own: Iterator[Rows], channel: Channel, tag: str) -> Iterator[Rows]:
    """Every rank gets all rows, so each knows whose next block is needed, and they end together."""
    if channel.size == 1:
        return own
    blocks = map(Rows.packed, in_blocks(own, _ROUND_BYTES // channel.size))

    def fetch(asked: Sequence[bool]) -> list[Rows | None]:
        by_rank = channel.gather(tag, next(blocks, None) if asked[channel.rank] else None)
        return [packed and Rows.unpacked(packed) for packed in by_rank]

    return _merged(fetch, channel.size)


def _merged(fetch: Fetch, count: int) -> Iterator[Rows]:
    held: dict[int, Rows] = {}
    # The streams that may have more, and the length of each one's latest block.
    block_lengths = dict.fromkeys(range(count), 0)
    while block_lengths:
        # Topping up before a stream runs dry lets each round take much from all of them.
        asked = [2 * len(held.get(each, ())) <= block_lengths.get(each, -1) for each in range(count)]
        for stream, block in enumerate(fetch(asked)):
            if block is not None:
                held[stream] = Rows.joined([held[stream], block]) if stream in held else block
                block_lengths[stream] = len(block)
            elif asked[stream]:
                del block_lengths[stream]

        # No row that is still to come lies before this index.
        bound = min((held[stream].index[-1] for stream in block_lengths), default=None)
        ready = []
        for stream, rows in held.items():
            end = len(rows) if bound is None else np.searchsorted(rows.index, bound, side="right")
            ready.append(rows[:end])
            held[stream] = rows[end:]
        if any(ready):
            yield Rows.joined(ready).sorted()
