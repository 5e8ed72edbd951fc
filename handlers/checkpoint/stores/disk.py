"""A folder of checkpoints, on a disk or behind a URL. Each is a zip file, or a folder if it is sharded."""

import re
from collections.abc import Container, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ....common.urls import redacted
from ....distributed.exchange.channel import Channel
from ..naming import Naming
from . import sharded, zip_format
from .base import Contents, DamagedFileError, Label, Listing, Store
from .callback import call_saver
from .disk_saver import LABEL_AND_RECORD, DiskSaver
from .folders import Folder
from .sending import read_on_all_ranks


class DiskStore(Store):
    can_resume = True

    def __init__(self, saver: DiskSaver) -> None:
        self.save_handler = self._saver = saver
        self.writer = saver.save_on_rank
        self.is_plain_folder = (type(saver).__call__, type(saver).remove) == (
            DiskSaver.__call__,
            DiskSaver.remove,
        )
        # For each series that has been listed, the labels of the files that are known.
        self._known: dict[str, dict[str, Label]] = {}

    def save(self, contents: Contents, label: Label, metadata: Mapping[str, Any]) -> None:
        if self._folder.is_folder(label.filename):
            raise FileExistsError(
                f"{redacted(self.locate(label.filename))} is a folder, as a sharded checkpoint is, and a "
                "file cannot replace it in one step. Put {global_step} in filename_pattern, use another "
                "filename_prefix, or pass sharded=True."
            )
        metadata = {**metadata, LABEL_AND_RECORD: (label, contents.record)}
        call_saver(self._saver, contents.payload, label.filename, metadata)
        if label.series in self._known:
            self._known[label.series][label.filename] = label

    def draft(self, label: Label, channel: Channel, writer: int, tag: str) -> sharded.Draft:
        """Begins a sharded checkpoint."""
        self.locate(label.filename)
        if channel.rank == writer:
            self._prepare(label.series)
        return sharded.Draft(self._folder, label.series, label.filename, channel, writer, tag)

    def check_shared(self, naming: Naming, channel: Channel, writer: int, tag: str) -> None:
        sharded.check_shared(self._folder, naming.series, channel, writer, tag)

    def load(self, filename: str, channel: Channel, writer: int, tag: str) -> Contents:
        if self._is_sharded(filename, channel, writer, tag):
            return self._load_sharded(filename, channel, writer, tag)
        return read_on_all_ranks(self._folder, filename, channel, writer, tag)

    def list(self, naming: Naming) -> Listing:
        self._prepare(naming.series)
        listing = self._read_labels(naming)
        self._known[naming.series] = dict(listing.labels)
        if "{global_step}" not in naming.series:
            listing.unlabelled.sort(key=self._folder.modified)
        return listing

    def check_writable(self, naming: Naming) -> None:
        self._saver._check_writable(naming.series)

    def claim(self, naming: Naming) -> AbstractContextManager[bool]:
        return self._folder.claim(naming.series)

    def new_from_other_jobs(self, naming: Naming, job: str) -> Sequence[str]:
        is_first_look = naming.series not in self._known
        known = self._known.setdefault(naming.series, {})
        # There may be thousands. A twin of this job would overwrite the newest.
        older = sorted(known, key=lambda name: known[name].serial)[:-1]
        labels = self._read_labels(naming, skip=set(older)).labels
        new = {name: label for name, label in labels.items() if known.get(name) != label}
        known.update(new)
        return [
            name
            for name, label in new.items()
            if not is_first_look
            and (label.series, label.filename) == (naming.series, name)
            and label.job != job
        ]

    def _read_labels(self, naming: Naming, skip: Container[str] = ()) -> Listing:
        folder, listing = self._folder, Listing()
        is_folder = folder.entries()
        names = (name for name in is_folder if name not in skip and naming.matches(name))
        for name in sorted(names, key=_in_number_order):
            try:
                label = (
                    sharded.read_label(folder.inside(name))
                    if is_folder[name]
                    else zip_format.read_label(folder, name)
                )
                if label is not None:
                    listing.labels[name] = label
                elif not is_folder[name]:
                    listing.unlabelled.append(name)
            except DamagedFileError as error:
                listing.damage[name] = str(error)
        return listing

    def verify(self, filename: str, channel: Channel, writer: int, tag: str) -> None:
        """The ranks share out the files of a sharded one."""
        is_sharded = self._is_sharded(filename, channel, writer, tag)
        share = (channel.rank - writer) % channel.size
        damage, is_missing = None, False
        try:
            if is_sharded:
                sharded.verify(self._folder.inside(filename), share, channel.size)
            elif channel.rank == writer:
                zip_format.verify(self._folder, filename)
        except DamagedFileError as error:
            damage = str(error)
        except FileNotFoundError:
            is_missing = True
        damages, missing, folders = zip(
            *channel.gather(tag, (damage, is_missing, None if share else str(self._folder))), strict=True
        )
        if missing[writer]:
            raise FileNotFoundError(
                f"{filename} was removed from {folders[writer]} before it could be checked"
            )
        if any(missing) and not damages[writer]:
            raise sharded.not_shared_error(
                [rank for rank, lacks in enumerate(missing) if lacks], folders[writer]
            )
        if any(damages):
            raise DamagedFileError(next(filter(None, damages)))

    def remove(self, filename: str, series: str) -> None:
        self.locate(filename)
        if self._folder.is_folder(filename):
            sharded.remove(self._folder, filename, series)
        else:
            self._saver.remove(filename)
        for known in self._known.values():
            known.pop(filename, None)

    def locate(self, filename: str) -> Path | str:
        return self._saver._path(filename)

    @property
    def _folder(self) -> Folder:
        return self._saver._folder

    def _prepare(self, series: str) -> None:
        self._saver._prepare(series)
        sharded.clear_leftovers(self._folder, series)

    def _load_sharded(self, filename: str, channel: Channel, writer: int, tag: str) -> Contents:
        try:
            token, contents = sharded.read(self._folder.inside(filename))
        except FileNotFoundError:
            token = contents = None
        # Another job may have replaced it meanwhile, or a rank may have another folder of the same name.
        if len(set(channel.gather(tag, token))) > 1 or contents is None:
            raise FileNotFoundError(f"The ranks do not all find the same {filename} in {self._folder}")
        return contents

    def _is_sharded(self, filename: str, channel: Channel, writer: int, tag: str) -> bool:
        return channel.gather(tag, channel.rank == writer and self._folder.is_folder(filename))[writer]


def _in_number_order(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]
