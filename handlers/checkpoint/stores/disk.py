"""A folder of zip files, written so that a crash at any moment leaves the old ones whole."""

import re
from collections.abc import Container, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ....distributed.exchange.channel import Channel
from ..naming import Naming
from . import zip_format
from .base import Contents, DamagedFileError, Label, Listing, Store, finished
from .callback import call_saver
from .disk_saver import LABEL_AND_RECORD, DiskSaver
from .sending import read_on_all_ranks


class DiskStore(Store):
    can_resume = True

    def __init__(self, saver: DiskSaver) -> None:
        self.save_handler = self._saver = saver
        self.writer = saver.save_on_rank
        # For each series that has been listed, the labels of the files that are known.
        self._known: dict[str, dict[str, Label]] = {}

    def save(self, contents: Contents, label: Label, metadata: Mapping[str, Any]) -> "Future[None]":
        metadata = {**metadata, LABEL_AND_RECORD: (label, contents.record)}
        call_saver(self._saver, contents.payload, label.filename, metadata)
        if label.series in self._known:
            self._known[label.series][label.filename] = label
        return finished()

    def load(self, filename: str, channel: Channel, writer: int, tag: str) -> Contents:
        return read_on_all_ranks(self._saver._folder, filename, channel, writer, tag)

    def list(self, naming: Naming) -> Listing:
        self._saver._prepare(naming.series)
        listing = self._read_labels(naming)
        self._known[naming.series] = dict(listing.labels)
        if "{global_step}" not in naming.series:
            listing.unlabelled.sort(key=self._saver._folder.modified)
        return listing

    def check_writable(self, naming: Naming) -> None:
        self._saver._check_writable(naming.series)

    def claim(self, naming: Naming) -> AbstractContextManager[bool]:
        return self._saver._folder.claim(naming.series)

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
        folder, listing = self._saver._folder, Listing()
        files = (name for name, is_folder in folder.entries().items() if not is_folder)
        names = (name for name in files if name not in skip and naming.matches(name))
        for name in sorted(names, key=_in_number_order):
            try:
                if (label := zip_format.read_label(folder, name)) is None:
                    listing.unlabelled.append(name)
                else:
                    listing.labels[name] = label
            except DamagedFileError as error:
                listing.damage[name] = str(error)
        return listing

    def verify(self, filename: str) -> None:
        zip_format.verify(self._saver._folder, filename)

    def remove(self, filename: str) -> None:
        self._saver.remove(filename)
        for known in self._known.values():
            known.pop(filename, None)

    def locate(self, filename: str) -> Path | str:
        return self._saver._path(filename)


def _in_number_order(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]
