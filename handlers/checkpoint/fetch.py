"""Brings the newest intact file to every rank, since only the writer may be able to read the folder."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from ...distributed.group import Group
from .folder import Survey
from .naming import Naming
from .resume.resumer import Contents
from .series import Series
from .stores import zip_format as file_format

_CHUNK_BYTES = 1 << 26


def fetch_newest(all_series: Sequence[tuple[Series, Naming]], group: Group, tag: str) -> Contents | None:
    """Every rank calls it. Each series also takes over the files of earlier runs."""
    channel, writer = group._channel, all_series[0][0].writer
    surveys = [series.look(naming) if group.rank == writer else None for series, naming in all_series]
    newest = _newest_intact([found for found in surveys if found is not None])
    for (series, _), found in zip(all_series, surveys, strict=True):
        series.recall(found, channel, tag)
    if (name := channel.gather(tag, newest and str(newest))[writer]) is None:
        return None
    path = Path(name)
    with open(path, "rb") if group.rank == writer else io.BytesIO() as file:
        if group.size > 1:
            _share(file, group, writer)
        return Contents(path, file_format.read_payload(file, path), file_format.read_run(file, path))


def _newest_intact(surveys: Sequence[Survey]) -> Path | None:
    own = [(label, found) for found in surveys for label in found.own]
    own.sort(key=lambda pair: pair[0].serial)
    oldest_first = [(name, found) for found in surveys for name in found.unlabelled]
    oldest_first += [(label.filename, found) for label, found in own]
    return next((found.folder / name for name, found in oldest_first[::-1] if found.is_intact(name)), None)


def _share(file: IO[bytes], group: Group, writer: int) -> None:
    while chunk := group.broadcast(file.read(_CHUNK_BYTES) if group.rank == writer else None, writer):
        if group.rank != writer:
            file.write(chunk)
