"""A sharded checkpoint: a folder with a file from each rank, and an index that commits them."""

from .draft import Draft, NanInPartError, check_shared, clear_leftovers, not_shared_error, remove
from .index import read, read_label, verify
from .parts import Shard, StoredTensor, fill

__all__ = [
    "Draft",
    "NanInPartError",
    "Shard",
    "StoredTensor",
    "check_shared",
    "clear_leftovers",
    "fill",
    "not_shared_error",
    "read",
    "read_label",
    "remove",
    "verify",
]
