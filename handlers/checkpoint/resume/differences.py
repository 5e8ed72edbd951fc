"""Brings to the writer what other ranks hold differently. What is alike is compared, and never sent."""

import hashlib
import io
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ....common.nested import is_plain_row, leaves, map_tensors
from ....distributed.backends.torch.dtensors import local_part
from ....distributed.exchange import wire
from ....distributed.exchange.broadcast import broadcast
from ....distributed.exchange.channel import Channel

_MOST_BYTES_PER_GATHER = 1 << 24


def digest(state: Any) -> str:
    """Unlike the wire's, it takes any state, and does not make a sparse tensor dense."""
    total = hashlib.sha256()
    for keys, leaf in leaves(state, _is_flat):
        total.update(repr(keys).encode() + _bytes_of(local_part(leaf)))
    return total.hexdigest()[:24]


def unlike_the_writers(values: Mapping[str, Any], channel: Channel, writer: int, tag: str) -> dict[str, Any]:
    """Those of this rank's values that the writer has too, but with other contents. Every rank calls it."""
    if channel.size == 1:
        return {}
    digests = {name: digest(value) for name, value in values.items()}
    writers = broadcast(channel, tag, digests, writer)
    return {name: values[name] for name, own in digests.items() if writers.get(name, own) != own}


def send_to_writer(values: Mapping[str, Any], channel: Channel, writer: int, tag: str) -> dict[int, Any]:
    """The writer gets the values of each rank that has any, for `unpack`. Every rank calls it."""
    data = _pack(values) if values else b""
    sizes = channel.gather(tag, len(data))
    if not any(sizes):
        return {}
    if max(sizes) * channel.size <= _MOST_BYTES_PER_GATHER:
        arriving = enumerate(channel.gather(tag, data))
    else:
        # One at a time, so that only the writer's memory grows with the world.
        arriving = ((rank, broadcast(channel, tag, data, rank)) for rank, size in enumerate(sizes) if size)
    return {rank: _as_tensor(each) for rank, each in arriving if each and channel.rank == writer}


def unpack(packed: torch.Tensor | None) -> dict[str, Any]:
    if packed is None:
        return {}
    return torch.load(io.BytesIO(packed.numpy().data), map_location="cpu", weights_only=True)


def _pack(values: Mapping[str, Any]) -> bytes:
    """The wire takes less than a checkpoint does. The writer stores these bytes without opening them."""
    torch.save(map_tensors(lambda tensor: tensor.cpu(), dict(values)), buffer := io.BytesIO())
    return buffer.getvalue()


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def _is_flat(container: Any) -> bool:
    """Such as a long list of indices, which is quicker to take whole."""
    return not container or is_plain_row(container)


def _bytes_of(leaf: Any) -> bytes:
    if leaf is None or isinstance(leaf, int | float | str):
        return repr(leaf).encode()
    if isinstance(leaf, set | frozenset):
        return repr(sorted(map(digest, leaf))).encode()
    if isinstance(leaf, torch.Tensor) and leaf.is_sparse:
        # As they stand: to coalesce them would round.
        leaf = leaf._indices(), leaf._values()
    elif isinstance(leaf, torch.Tensor) and leaf.is_quantized:
        leaf = leaf.dequantize()
    try:
        return wire.digest(leaf).encode()
    except TypeError:
        return pickle.dumps(leaf)
