"""The checkpoints in a run's folder, read without instep."""

import hashlib
import io
import json
import pickle
import warnings
import zipfile
import zlib
from typing import NamedTuple

import torch
import torch.distributed.checkpoint as dcp

_INDEX, _METADATA = "instep.pt", ".metadata"


class Saved(NamedTuple):
    """The intact checkpoints of a folder, and the names of all else."""

    latest: dict
    """The path for each step."""
    best: dict
    """The digest of the weights for each name."""
    damaged: list
    leftovers: list
    """What a save or a removal that was cut short has left. No run would take it for a checkpoint."""


class _Checkpoint(NamedTuple):
    state: dict
    files: list


def digest(tensors):
    return hashlib.sha256(b"".join(tensor.cpu().numpy().tobytes() for tensor in tensors)).hexdigest()


def survey(folder):
    saved, accounted_for = Saved({}, {}, [], []), set(folder.rglob("*tfevents*"))
    unfinished = {json.loads(marker.read_text()) for marker in folder.glob(".*.unfinished")}
    for path in sorted(folder.glob("[!.]*.pt")):
        if path.name in unfinished and not (path / _INDEX).exists():
            continue
        if (checkpoint := _load(path)) is None:
            saved.damaged.append(path.name)
        elif path.name.startswith("latest"):
            saved.latest[checkpoint.state["trainer"]["iteration"]] = path
        else:
            saved.best[path.name] = digest(checkpoint.state.values())
        accounted_for |= {path, *(checkpoint.files if checkpoint else path.glob("*"))}
    saved.leftovers.extend(
        sorted(str(path.relative_to(folder)) for path in set(folder.rglob("*")) - accounted_for)
    )
    return saved


def _load(path):
    try:
        return _load_folder(path) if path.is_dir() else _Checkpoint(_load_file(path), [])
    except (Exception, dcp.CheckpointException):
        return None


def _load_file(path):
    with zipfile.ZipFile(path) as archive:
        if member := archive.testzip():
            raise ValueError(f"The checksum of {member} is wrong")
    return torch.load(path, weights_only=True)


def _load_folder(folder):
    index = _load_file(folder / _INDEX)
    parts = [folder / f"{index['token']}-{rank}.distcp" for rank in range(len(index["parts"]))]
    # The file for torch's own loader gets its name just after the commit.
    if not (metadata := folder / (index["token"] + _METADATA)).exists():
        metadata = folder / _METADATA
    for path, (length, checksum) in zip(
        [*parts, metadata], [*index["parts"], index["metadata"]], strict=True
    ):
        if (len(data := path.read_bytes()), zlib.crc32(data)) != (length, checksum):
            raise ValueError(f"The checksum of {path} is wrong")
    states = torch.load(io.BytesIO(index["states"].numpy().data), weights_only=True)
    state = states | _load_as_torch_does(folder, pickle.loads(metadata.read_bytes()))
    return _Checkpoint(state, [folder / _INDEX, folder / _METADATA, *parts])


def _load_as_torch_does(folder, metadata):
    reader = dcp.FileSystemReader(folder)
    reader.read_metadata = lambda: metadata
    entries = metadata.state_dict_metadata
    tensors = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in entries.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(tensors, storage_reader=reader, no_dist=True)
    return tensors


def damage(checkpoint, form, which, where):
    """Returns the file that it has changed or deleted."""
    files = sorted(checkpoint.iterdir()) if checkpoint.is_dir() else [checkpoint]
    path = files[int(which * len(files))]
    data = bytearray(path.read_bytes())
    if form == "deleted":
        path.unlink()
        return path
    if form != "changed bytes":
        del data[int(where * len(data)) if form == "cut short" else 0 :]
    elif path.suffix == ".pt":
        # The padding between a zip's members means nothing, so the change is made inside one.
        with zipfile.ZipFile(path) as archive:
            member = archive.read(max(archive.infolist(), key=lambda info: info.file_size))
        data[data.index(member) + int(where * len(member))] ^= 0xFF
    else:
        data[int(where * len(data))] ^= 0xFF
    path.write_bytes(data)
    return path
