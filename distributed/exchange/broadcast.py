"""One rank's value for all, under a tag that names what the user asked for."""

from typing import Any

import numpy as np

from . import wire
from .channel import Channel


def broadcast(channel: Channel, tag: str, value: Any, src: int = 0) -> Any:
    """What ranks other than ``src`` pass is ignored."""
    with channel.guard(tag):
        data = wire.join([wire.encode(value)]) if channel.rank == src else b""
    # A sum to which only one rank adds takes the same memory at any world size. A gather does not.
    words = np.frombuffer(data + bytes(-len(data) % 8), np.int64)
    sums, *_ = channel.merge(tag, {"value": words} if data else {})
    return wire.decode(wire.split(sums["value"].view(np.uint8).data)[0], channel.backend.device)
