"""The checkpoints in a run's folder, read without instep."""

import hashlib
import zipfile
from typing import NamedTuple

import torch


class Saved(NamedTuple):
    """The intact files of a folder, and the names of the others."""

    latest: dict
    """The path for each step."""
    best: dict
    """The digest of the weights for each name."""
    damaged: list


def digest(state_dict):
    weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in state_dict.values())
    return hashlib.sha256(weights).hexdigest()


def survey(folder):
    saved = Saved({}, {}, [])
    for path in sorted(folder.glob("[!.]*.pt")):
        if (content := _load(path)) is None:
            saved.damaged.append(path.name)
        elif path.name.startswith("latest"):
            saved.latest[content["trainer"]["iteration"]] = path
        else:
            saved.best[path.name] = digest(content)
    return saved


def _load(path):
    try:
        with zipfile.ZipFile(path) as archive:
            return None if archive.testzip() else torch.load(path, weights_only=True)
    except Exception:
        return None


def damage(path, form, where):
    data = bytearray(path.read_bytes())
    if form == "changed bytes":
        # The padding between a zip's members means nothing, so the change is made inside one.
        with zipfile.ZipFile(path) as archive:
            member = archive.read(max(archive.infolist(), key=lambda info: info.file_size))
        data[data.index(member) + int(where * len(member))] ^= 0xFF
    else:
        del data[int(where * len(data)) if form == "cut short" else 0 :]
    path.write_bytes(data)
