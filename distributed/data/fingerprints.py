"""Short digests of batches and data sets, by which ranks tell whether they hold the same data.

They look at a spread of the values, so they cost little at any size. Unequal digests are a proof of
unequal data, and equal ones are a strong hint.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from ...common.nested import leaves
from ..backends.torch.dtensors import local_part

_MOST_ELEMENTS = 4096
_MOST_ITEMS = 64
_SCALARS = (bool, int, float, str, bytes, np.generic)


def fingerprint(value: Any) -> str:
    digest = hashlib.blake2b(digest_size=6)
    for part in _parts(value, _MOST_ITEMS):
        digest.update(part)
    return digest.hexdigest()


def varies(batch: Any) -> bool:
    """False for a stand-in, whose samples are all the same."""
    for _, column in leaves(batch, is_leaf=_holds_scalars):
        column = local_part(column) if isinstance(column, torch.Tensor) else column
        if isinstance(column, torch.Tensor | np.ndarray) and column.ndim:
            # A batch of one is judged by its elements.
            column = column.reshape(-1) if len(column) == 1 else column
        elif not _holds_scalars(column):
            continue
        if len({fingerprint(column[index]) for index in range(len(column))[_spread(len(column))]}) > 1:
            return True
    return False


def split_of(dataset: Any) -> str | None:
    """Of the indices that a Subset, as from ``random_split``, has of another data set."""
    indices = [each.indices for each in _parts_of(dataset) if isinstance(each, Subset)]
    return f"indices with the digest {fingerprint(indices)}" if indices else None


def contents_of(dataset: Any) -> str | None:
    """Of the lists and arrays that it holds with an entry for each sample. It loads none of the samples."""
    columns = [column for part in _parts_of(dataset) for column in _columns(part)]
    return f"data with the digest {fingerprint(columns)}" if columns else None


def _parts_of(dataset: Any) -> Iterator[Any]:
    yield dataset
    if isinstance(dataset, Subset | ConcatDataset):
        for inner in [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets:
            yield from _parts_of(inner)


def _columns(dataset: Any) -> list[Any]:
    if isinstance(dataset, Subset | ConcatDataset) or not hasattr(dataset, "__len__"):
        return []
    if isinstance(dataset, TensorDataset):
        return list(dataset.tensors)
    if _is_column(dataset):
        return [dataset]
    # A cache fills differently on each rank.
    named = (each for name, each in getattr(dataset, "__dict__", {}).items() if "cache" not in name.lower())
    columns = (each for each in named if _is_column(each) and len(each) == len(dataset))
    return [each for each in columns if not (isinstance(each, list) and any(item is None for item in each))]


def _is_column(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or (
        isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0
    )


def _parts(value: Any, most_items: int) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor | np.ndarray):
        yield f"{tuple(value.shape)}".encode()
        yield from _elements(value)
    elif isinstance(value, str | os.PathLike):
        # Each host may have the same files in a folder of its own.
        text = os.fsdecode(value)
        yield (os.path.basename(text) if os.path.isabs(text) else text).encode(errors="replace")
    elif isinstance(value, _SCALARS):
        yield value if isinstance(value, bytes) else f"{value},".encode()
    elif isinstance(value, Mapping | list | tuple | range) and most_items:
        items: Sequence[Any] = list(value.values()) if isinstance(value, Mapping) else value
        yield f"[{len(items)}".encode()
        for item in items[_spread(len(items), most_items)]:
            # Fewer at each depth, to bound the work.
            yield from _parts(item, most_items // 2)
    else:
        yield type(value).__name__.encode()


def _elements(array: torch.Tensor | np.ndarray) -> Iterator[bytes]:
    if isinstance(array, np.ndarray):
        some = array.flat[_spread(array.size, _MOST_ELEMENTS)]
        yield from _parts(list(some), _MOST_ITEMS) if array.dtype.hasobject else [some.tobytes()]
    elif array.layout == torch.strided and not (array.is_meta or array.is_nested or array.is_quantized):
        # A plain tensor, since subclasses such as MONAI's do work of their own at each operation.
        flat = local_part(array).detach().as_subclass(torch.Tensor).reshape(-1)
        some = flat[_spread(len(flat), _MOST_ELEMENTS)].cpu()
        yield (
            (some.float() if some.is_floating_point() and some.itemsize < 4 else some)
            .numpy(force=True)
            .tobytes()
        )


def _spread(length: int, most: int = _MOST_ITEMS) -> slice:
    # An odd step does not keep to one column of an image.
    return slice(None, None, (length // most) | 1)


def _holds_scalars(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, _SCALARS) for item in value)
