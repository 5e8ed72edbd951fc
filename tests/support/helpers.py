"""Small things that many tests use, inside and outside the ranks."""

import torch

from instep.distributed import world
from instep.distributed.discovery import channel_of


def mine(by_rank, default=None):
    """This rank's entry. Ranks beyond the list get the default."""
    return by_rank[world().rank] if world().rank < len(by_rank) else default


def on_device(values, dtype=None):
    return torch.as_tensor(values, dtype=dtype).to(world().device)


def error_of(function, *args):
    """The type and text of what the call raises. Catching it inside a rank keeps the workers alive."""
    try:
        function(*args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def exchanges_so_far():
    return channel_of(None)._exchanges
