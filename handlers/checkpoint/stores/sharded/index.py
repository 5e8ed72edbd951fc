"""The index of a sharded checkpoint. It is an ordinary checkpoint file, with a mark in place of each tensor.

All other files begin with a token that is new for each save, and the index names one token. So whatever
else the folder holds, it gives the tensors of one save.
"""

import io
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .....common.nested import leaves, map_leaves
from .....common.urls import redacted
from .....distributed.backends.torch.resharding import Box, Entry, Piece, stock_metadata
from .. import zip_format
from ..base import Contents, DamagedFileError, Label
from ..folders import Folder
from .parts import Shard, StoredTensor

VERSION = 1
INDEX, STOCK_METADATA = "instep.pt", ".metadata"
TOKEN_BYTES = 8
OF_A_SAVE = re.compile(r"[0-9a-f]{16}(-\d+\.(distcp|json)|\.metadata)")
_READ_BYTES = 1 << 22


def part_name(token: str, rank: int) -> str:
    return f"{token}-{rank}.distcp"


def waiting_metadata(token: str) -> str:
    """The name that ``.metadata`` has until the index is written."""
    return token + STOCK_METADATA


def write(
    folder: Folder,
    token: str,
    reports: Sequence[Mapping[str, Any]],
    contents: Contents,
    label: Label,
) -> None:
    """``reports`` are what ``write_part`` gave on each rank."""
    tensors, for_stock = {}, {}
    for tree in (contents.payload, contents.record):
        for keys, shard in ((keys, leaf) for keys, leaf in leaves(tree) if isinstance(leaf, Shard)):
            tensors[_mark(token, shard)] = fields = _fields_of(shard, reports)
            if tree is contents.payload:
                names = tuple(map(str, keys))
                for_stock[".".join(names)] = _entry(token, fields, names)
    with folder.writing(waiting_metadata(token)) as file:
        file.write(metadata := stock_metadata(for_stock))
    states, record = map_leaves(
        lambda leaf: _mark(token, leaf) if isinstance(leaf, Shard) else leaf,
        (contents.payload, contents.record),
    )
    # Apart, so that the folder can be checked even if the states do not load.
    torch.save(states, buffer := io.BytesIO())
    index = {
        "version": VERSION,
        "token": token,
        "parts": [(report["length"], report["checksum"]) for report in reports],
        "metadata": (len(metadata), zlib.crc32(metadata)),
        "tensors": tensors,
        "states": torch.frombuffer(bytearray(buffer.getbuffer()), dtype=torch.uint8),
    }
    with folder.writing(INDEX) as file:
        zip_format.write(file, index, label, record, {})


def read_label(folder: Folder) -> Label | None:
    """None for a folder that is not a sharded checkpoint."""
    return zip_format.read_label(folder, INDEX) if _has_index(folder) else None


def read(folder: Folder) -> tuple[str, Contents]:
    """The token, and the contents with a `StoredTensor` for each tensor."""
    contents = zip_format.read(folder, INDEX)
    index = _checked(folder, contents.payload)
    stored = {
        mark: StoredTensor(folder, _entry(index["token"], fields), fields["was_dtensor"])
        for mark, fields in index["tensors"].items()
    }
    trees = zip_format.load(io.BytesIO(index["states"].numpy().data), str(folder)), contents.record
    states, record = map_leaves(lambda leaf: stored.get(leaf, leaf) if type(leaf) is str else leaf, trees)
    return index["token"], Contents(states, record)


def token_of(folder: Folder) -> str | None:
    """None where no save has been committed."""
    return _intact_index(folder)["token"] if INDEX in folder.entries() else None


def verify(folder: Folder, share: int = 0, shares: int = 1) -> None:
    """Raises `DamagedFileError` unless the index is as it was written, and that share of the other files."""
    if not _has_index(folder):
        raise FileNotFoundError(f"{redacted(folder.locate(INDEX))} does not exist")
    index, present = _intact_index(folder), folder.entries()
    waiting = waiting_metadata(index["token"])
    files = {part_name(index["token"], rank): part for rank, part in enumerate(index["parts"])}
    files[waiting if waiting in present else STOCK_METADATA] = index["metadata"]
    if missing := [name for name in files if name not in present]:
        raise _damaged(folder, missing[0], "it is missing")
    for name in list(files)[share::shares]:
        if _length_and_checksum(folder, name) != tuple(files[name]):
            raise _damaged(folder, name, "its checksum is wrong")


def _has_index(folder: Folder) -> bool:
    if INDEX not in (names := folder.entries()) and any(map(OF_A_SAVE.fullmatch, names)):
        raise _damaged(folder, INDEX, "it is missing")
    return INDEX in names


def _intact_index(folder: Folder) -> Any:
    zip_format.verify(folder, INDEX)
    return _checked(folder, zip_format.read_payload(folder, INDEX))


def _checked(folder: Folder, index: Any) -> Any:
    place = redacted(folder.locate(INDEX))
    if not (isinstance(index, dict) and "version" in index):
        raise ValueError(f"{place} is not the index of a sharded checkpoint")
    if index["version"] != VERSION:
        raise ValueError(f"{place} has format version {index['version']}. Upgrade instep to use it.")
    if not OF_A_SAVE.fullmatch(waiting_metadata(index["token"])):
        raise _damaged(folder, INDEX, "it names files that are not its own")
    return index


def _fields_of(shard: Shard, reports: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    rows = [
        [rank, *row] for rank, report in enumerate(reports) for row in report["blocks"].get(shard.key, ())
    ]
    if (written := sum(math.prod(row[3 + len(shard.shape) :]) for row in rows)) != math.prod(shard.shape):
        raise ValueError(
            f"Checkpoint cannot save {shard.key}: its shape is {list(shard.shape)}, but the ranks' shards "
            f"have {written} elements in all. Shard it alike on every rank."
        )
    blocks = torch.tensor(rows, dtype=torch.int64, device="cpu")
    return {"shape": shard.shape, "dtype": shard.dtype, "was_dtensor": shard.was_dtensor, "blocks": blocks}


def _entry(token: str, fields: Mapping[str, Any], keys: tuple[str, ...] = ()) -> Entry:
    dims = len(fields["shape"])
    pieces = tuple(
        Piece(Box(tuple(box[:dims]), tuple(box[dims:])), part_name(token, rank), start, length)
        for rank, start, length, *box in fields["blocks"].tolist()
    )
    return Entry(keys, tuple(fields["shape"]), fields["dtype"], pieces)


def _mark(token: str, shard: Shard) -> str:
    return f"{token}:{shard.key}"


def _length_and_checksum(folder: Folder, name: str) -> tuple[int, int]:
    length = checksum = 0
    with folder.open(name) as file:
        while data := file.read(_READ_BYTES):
            length, checksum = length + len(data), zlib.crc32(data, checksum)
    return length, checksum


def _damaged(folder: Folder, name: str, why: str) -> DamagedFileError:
    return DamagedFileError(f"{redacted(folder.locate(name))} is damaged ({why})")
